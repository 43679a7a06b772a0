-- Facts about element types.
local dtypes = {}

---@type table<string, integer>
dtypes.bytes = {bool = 1, u8 = 1, i32 = 4, i64 = 8, f16 = 2, bf16 = 2, f32 = 4, f64 = 8}

---The type of sums and of `.grad`, for each floating-point type and for those alone.
---@type table<string, tide.Dtype>
dtypes.accumulator = {f16 = "f32", bf16 = "f32", f32 = "f32", f64 = "f64"}

return dtypes
