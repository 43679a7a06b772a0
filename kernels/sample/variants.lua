local tide = require "tide"

for _, case in ipairs {
  {"bf16", 128256}, {"f32", 50257}, { "f64", 100 }
}
do tide.zeros({2, case[2]}, {dtype = case[1]}) : sample{top_k = 5, top_p = 0.9} end
