local tide = require "tide"

tide.packed_positions(tide.zeros({2}, {dtype = "i32"}), 100)
