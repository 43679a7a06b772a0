-- The dtypes of a traced op, by the rules that kernels/elementwise/elementwise.c applies to tensors.
local check = require "tide.check"
local dtypes = require "tide.dtypes"
local native = require "tide.native"

local promotion = {}

-- Standings: a later one yields its dtype to an earlier one, unless it is of a higher kind.
promotion.TENSOR, promotion.SCALAR, promotion.NUMBER = 1, 2, 3

local ORDER = {bool = 1, u8 = 2, i32 = 3, i64 = 4, f16 = 5, bf16 = 6, f32 = 7, f64 = 8}
local LEVEL = {bool = 1, u8 = 2, i32 = 2, i64 = 2, f16 = 3, bf16 = 3, f32 = 3, f64 = 3}
local RANGE = {u8 = {0, 2 ^ 8}, i32 = {-2 ^ 31, 2 ^ 31}}

---@param dtype tide.Dtype
---@return "bool"|"integer"|"real"
function promotion.kind(dtype)
  return ({"bool", "integer", "real"})[LEVEL[dtype]]
end

---@param dtype tide.Dtype
---@param standing integer
---@param operand? tide.TraceNode|number
---@return tide.Dtype
---@return integer standing
local function joined(dtype, standing, operand)
  if not operand then
    return dtype, standing
  end
  local other, its_standing
  if type(operand) == "number" then
    other, its_standing = operand % 1 == 0 and math.abs(operand) < 2 ^ 63 and "i64" or "f32", promotion.NUMBER
  else
    other, its_standing = operand.dtype, operand.standing
  end
  if its_standing == standing and ORDER[dtype] * ORDER[other] == ORDER.f16 * ORDER.bf16 then
    return "f32", standing
  elseif LEVEL[other] ~= LEVEL[dtype] then
    return LEVEL[other] > LEVEL[dtype] and other or dtype, LEVEL[other] > LEVEL[dtype] and its_standing or standing
  elseif its_standing < standing or its_standing == standing and ORDER[other] > ORDER[dtype] then
    return other, its_standing
  end
  return dtype, standing
end

---Refuses a number that the result's dtype would wrap.
---@param name string
---@param dtype tide.Dtype
---@param operand? tide.TraceNode|number
local function check_fits(name, dtype, operand)
  if type(operand) == "number" and (operand < RANGE[dtype][1] or operand >= RANGE[dtype][2]) then
    check.fail("%s: %.16g is out of range for %s; use a wider dtype", name, operand, dtype)
  end
end

---@param name string an elementwise function
---@param x tide.TraceNode|number
---@param y? tide.TraceNode|number
---@param z? tide.TraceNode|number
---@return tide.Dtype result
---@return tide.Dtype common what the operands are promoted to
---@return tide.Dtype compute what the formula runs in: f32, f64 or i64
function promotion.of(name, x, y, z)
  local rule = native.elementwise[name].rule
  local common, standing = joined("bool", promotion.NUMBER, rule ~= "select" and x or nil)
  common, standing = joined(common, standing, y)
  common = joined(common, standing, z)
  if rule == "select" and x.dtype ~= "bool" then
    check.fail("where: the condition must be bool, got %s", x.dtype)
  elseif rule == "real" and LEVEL[common] < 3 or type(y) == "number" and type(z) == "number" and rule == "select" then
    common = "f32"
  end
  local result = rule == "test" and "bool" or common
  if result == "bool" and (name == "neg" or name == "sub") then
    check.fail("%s: bool tensors have no minus; use logical_not to invert one, or logical_xor for where two differ",
      name)
  elseif RANGE[result] then
    check_fits(name, result, x)
    check_fits(name, result, y)
    check_fits(name, result, z)
  end
  return result, common, dtypes.accumulator[common] or "i64"
end

return promotion
