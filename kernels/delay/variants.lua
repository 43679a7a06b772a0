local tide = require "tide"

tide.kernels.delay(0)
