return {part_generators = require("tide.dist.data_parallel").seed_ranks}
