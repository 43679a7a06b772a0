// Every elementwise function, as a C expression that the host compiler builds for the CPU and NVRTC for the GPU.
// x, y and z are the inputs in order, and g is the last one: in a gradient, the gradient of the output.
//
//   FUNCTION(name, inputs, rule, for floating point, for integers[, help])    rules are in elementwise.h
//   CURVE(name, value, gradient[, help])    defines name(x) and name_backward(x, g); integers become f32
// One with a line of help is public: an op, a method and a part of tide.fuse, with its Lua type and its entry in the
// reference.
// The includer defines FUNCTION. lua/tide/trace/derivatives.lua says which of these make up each one's derivative.
// A gradient is 0 wherever g is, and takes its factors in an order that overflows only if the result does.
// clang-format off
#define CURVE(name, value, gradient, ...)                                                                              \
  FUNCTION(name, 1, MAP_REAL, value, 0, __VA_ARGS__)                                                                   \
  FUNCTION(name##_backward, 2, MAP_REAL, unless_zero(g, gradient), 0)

FUNCTION(copy, 1, MAP_CONVERT, x, x)
FUNCTION(ramp, 2, MAP_CONVERT, x + y * index, x + y * index)

FUNCTION(add, 2, MAP_PROMOTE, x + y, x + y, "`x + y`, broadcasting")
FUNCTION(sub, 2, MAP_PROMOTE, x - y, x - y, "`x - y`, broadcasting")
FUNCTION(mul, 2, MAP_PROMOTE, x * y, x * y, "`x * y`, broadcasting")
// Tests are joined by & and |, as a short circuit would become a branch for each element on the GPU.
// These two test x as well as g, so that for a constant x, as in attention's functions, the compiler drops the test.
FUNCTION(mul_backward, 2, MAP_REAL, (g == 0) & !(fabs(x) < INFINITY) ? 0 : g * x, 0)
FUNCTION(div_backward_x, 2, MAP_REAL, quotient(g, (g == 0) & !(fabs(x) > 0) ? 1 : x), 0)
// A 0 on either side silences an infinity or NaN on the other, as a probability of 0 does the slope of its logarithm.
FUNCTION(masked_product, 2, MAP_REAL, (x == 0) | (y == 0) ? 0 : x * y, 0)
FUNCTION(div, 2, MAP_REAL, quotient(x, y), 0, "`x / y`, broadcasting; always floating point")
FUNCTION(div_backward_y, 3, MAP_REAL, unless_zero(g, product_over_square(-g, x, y)), 0)
FUNCTION(mod, 2, MAP_PROMOTE, real_mod(x, y), integer_mod(x, y), "`x % y`, broadcasting; it has the sign of y")
FUNCTION(floor_divide, 2, MAP_PROMOTE, real_floor_divide(x, y), integer_floor_divide(x, y),
         "x / y rounded down; it has no gradient")
FUNCTION(pow, 2, MAP_PROMOTE, y == 2 ? x * x : pow(x, y), integer_pow(x, y))
FUNCTION(pow_backward_x, 3, MAP_REAL, unless_zero(g, unless_zero(y, pow_gradient(x, y, g))), 0)
FUNCTION(pow_backward_y, 3, MAP_REAL, x == 0 && y >= 0 ? 0 : unless_zero(g, g * gated(log(x), pow(x, y))), 0)
FUNCTION(atan2, 2, MAP_REAL, atan2(x, y), 0, "the angle whose tangent is x / y, from -pi to pi")
FUNCTION(atan2_backward, 3, MAP_REAL, unless_zero(g, atan2_gradient(x, y, g)), 0)
FUNCTION(maximum, 2, MAP_PROMOTE, (x != x) | (x > y) ? x : y, x > y ? x : y, "the larger of x and y")
FUNCTION(minimum, 2, MAP_PROMOTE, (x != x) | (x < y) ? x : y, x < y ? x : y, "the smaller of x and y")
FUNCTION(maximum_backward, 3, MAP_REAL, x < y ? 0 : x == y ? g / 2 : g, 0)
FUNCTION(at_least, 2, MAP_PROMOTE, (x != x) | (x >= y) ? x : y, x < y ? y : x)
FUNCTION(at_most, 2, MAP_PROMOTE, (x != x) | (x <= y) ? x : y, x > y ? y : x)
FUNCTION(lerp, 3, MAP_REAL, 2 * z < 1 ? x + z * (y - x) : y - (1 - z) * (y - x), 0,
         "x + z (y - x), which is exactly y where z is 1")
FUNCTION(lerp_backward, 3, MAP_REAL, unless_zero(g, g * (y - x)), 0)
FUNCTION(where, 3, MAP_SELECT, x != 0 ? y : z, x ? y : z)

FUNCTION(eq, 2, MAP_TEST, x == y, x == y, "true where x equals y")
FUNCTION(ne, 2, MAP_TEST, x != y, x != y, "true where x differs from y")
FUNCTION(lt, 2, MAP_TEST, x < y, x < y, "true where x is less than y")
FUNCTION(le, 2, MAP_TEST, x <= y, x <= y, "true where x is at most y")
FUNCTION(gt, 2, MAP_TEST, x > y, x > y, "true where x is greater than y")
FUNCTION(ge, 2, MAP_TEST, x >= y, x >= y, "true where x is at least y")
FUNCTION(logical_and, 2, MAP_TEST, x != 0 && y != 0, x && y, "true where neither is 0")
FUNCTION(logical_or, 2, MAP_TEST, x != 0 || y != 0, x || y, "true where either is other than 0")
FUNCTION(logical_xor, 2, MAP_TEST, (x != 0) != (y != 0), !x != !y, "true where just one is other than 0")
FUNCTION(logical_not, 1, MAP_TEST, x == 0, !x, "true where x is 0")
FUNCTION(isnan, 1, MAP_TEST, x != x, 0, "true where x is NaN")
FUNCTION(isinf, 1, MAP_TEST, fabs(x) == INFINITY, 0, "true where x is infinite")
FUNCTION(isfinite, 1, MAP_TEST, fabs(x) < INFINITY, 1, "true where x is neither NaN nor infinite")

FUNCTION(sign, 1, MAP_PROMOTE, x > 0 ? 1 : x < 0 ? -1 : x, (x > 0) - (x < 0), "-1, 0 or 1; it has no gradient")
FUNCTION(floor, 1, MAP_PROMOTE, floor(x), x, "rounds down; it has no gradient")
FUNCTION(ceil, 1, MAP_PROMOTE, ceil(x), x, "rounds up; it has no gradient")
FUNCTION(round, 1, MAP_PROMOTE, rint(x), x, "rounds to the nearest, and ties to even; it has no gradient")
FUNCTION(trunc, 1, MAP_PROMOTE, trunc(x), x, "rounds towards 0; it has no gradient")
FUNCTION(neg, 1, MAP_PROMOTE, -x, -x, "`-x`")
FUNCTION(abs, 1, MAP_PROMOTE, fabs(x), x < 0 ? -x : x, "the absolute value")
FUNCTION(abs_backward, 2, MAP_REAL, x > 0 ? g : x < 0 ? -g : unless_zero(g, x * 0), 0)
FUNCTION(relu, 1, MAP_PROMOTE, x < 0 ? 0 : x, x < 0 ? 0 : x, "max(x, 0)")
FUNCTION(relu_backward, 2, MAP_REAL, x <= 0 ? 0 : g, 0)
FUNCTION(square, 1, MAP_PROMOTE, x * x, x * x, "x times x")
FUNCTION(square_backward, 2, MAP_REAL, unless_zero(g, x * g * 2), 0)
// The gradient of (x - y)^2 / 2. Halves, as the difference itself may overflow.
FUNCTION(deviation_backward, 3, MAP_REAL, unless_zero(g, (x / 2 - y / 2) * g * 2), 0)
FUNCTION(leaky_relu, 2, MAP_REAL, x > 0 ? x : x * y, 0)
FUNCTION(leaky_relu_backward, 3, MAP_REAL, x > 0 ? g : g * y, 0)

CURVE(exp, exp(x), g * exp(x), "e to the power x")
CURVE(expm1, expm1(x), g * exp(x), "exp(x) - 1, accurate near 0")
CURVE(log, log(x), quotient(g, x), "the natural logarithm")
CURVE(log2, log2(x), g / (x * (real)0.6931471805599453), "the logarithm to base 2")
CURVE(log10, log10(x), g * (real)0.4342944819032518 / x, "the logarithm to base 10")
CURVE(log1p, log1p(x), quotient(g, 1 + x), "log(1 + x), accurate near 0")
CURVE(sqrt, sqrt(x), quotient(g, 2 * sqrt(x)), "the square root")
CURVE(rsqrt, quotient(1, sqrt(x)), quotient(quotient(-g / 2, x), sqrt(x)), "1 / sqrt(x)")
CURVE(reciprocal, quotient(1, x), quotient(quotient(-g, x), x), "1 / x")
CURVE(sin, sin(x), g * cos(x), "the sine of radians")
CURVE(cos, cos(x), -g * sin(x), "the cosine of radians")
CURVE(tan, tan(x), g * (1 + tan(x) * tan(x)), "the tangent of radians")
CURVE(asin, asin(x), g / sqrt((1 - x) * (1 + x)), "the inverse sine")
CURVE(acos, acos(x), -g / sqrt((1 - x) * (1 + x)), "the inverse cosine")
CURVE(atan, atan(x), atan2_gradient(x, 1, g), "the inverse tangent")
CURVE(sinh, sinh(x), g * cosh(x), "the hyperbolic sine")
CURVE(cosh, cosh(x), g * sinh(x), "the hyperbolic cosine")
CURVE(tanh, tanh(x), g * (4 * sigmoid_slope(2 * x)), "the hyperbolic tangent")
CURVE(erf, erf(x), g * exp(-x * x) * (real)1.1283791670955126, "the error function")
CURVE(sigmoid, sigmoid(x), g * sigmoid_slope(x), "1 / (1 + exp(-x))")
CURVE(softplus, fmax(x, (real)0) + log1p(exp(-fabs(x))), g * sigmoid(x), "log(1 + exp(x))")
CURVE(logsigmoid, fmin(x, (real)0) - log1p(exp(-fabs(x))), g * sigmoid(-x), "log(sigmoid(x)), without underflow")
CURVE(elu, x > 0 ? x : expm1(x), x > 0 ? g : g * exp(x), "x above 0, and exp(x) - 1 below")
CURVE(silu, gated(x, sigmoid(x)), g * silu_slope(x), "x times sigmoid(x)")
CURVE(gelu, gated(x, normal_cdf(x)), g * (normal_cdf(x) + gated(x, normal_pdf(x))))
CURVE(gelu_tanh, gelu_tanh_value(x), g * gelu_tanh_slope(x))
