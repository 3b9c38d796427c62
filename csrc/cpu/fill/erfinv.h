// The inverse error function, computed with the polynomials of Giles ("Approximating the erfinv
// function"). XLA uses the same ones, so normal draws follow JAX's even where both stray from the
// true function.
#pragma once

#include "csrc/cpu/simd/math.h"
#include "csrc/cpu/simd/rounding.h"

namespace jmo::cpu::JMO_ISA {

// Each list of coefficients starts with that of the highest power.
inline constexpr float kErfinvFloat[] = {2.81022636e-08f,  3.43273939e-07f, -3.5233877e-06f,
                                         -4.39150654e-06f, 0.00021858087f,  -0.00125372503f,
                                         -0.00417768164f,  0.246640727f,    1.50140941f};
inline constexpr float kErfinvFloatTail[] = {-0.000200214257f, 0.000100950558f, 0.00134934322f,
                                             -0.00367342844f,  0.00573950773f,  -0.0076224613f,
                                             0.00943887047f,   1.00167406f,     2.83297682f};
inline constexpr double kErfinvDouble[] = {
    -3.64441206401782e-21,  -1.6850591381820166e-19, 1.28584807152564e-18,
    1.1157877678025181e-17, -1.333171662854621e-16,  2.0972767875968562e-17,
    6.637638134358324e-15,  -4.054566272975207e-14,  -8.151934197605472e-14,
    2.6335093153082323e-12, -1.2975133253453532e-11, -5.415412054294628e-11,
    1.0512122733215323e-09, -4.112633980346984e-09,  -2.9070369957882005e-08,
    4.2347877827932404e-07, -1.3654692000834679e-06, -1.3882523362786469e-05,
    0.00018673420803405714, -0.000740702534166267,   -0.006033670871430149,
    0.24015818242558962,    1.6536545626831027};
inline constexpr double kErfinvDoubleTail[] = {
    2.2137376921775787e-09, 9.075656193888539e-08,  -2.7517406297064545e-07,
    1.8239629214389228e-08, 1.5027403968909828e-06, -4.013867526981546e-06,
    2.9234449089955446e-06, 1.2475304481671779e-05, -4.7318229009055734e-05,
    6.828485145957318e-05,  2.4031110387097894e-05, -0.0003550375203628475,
    0.0009532893797373805,  -0.0016882755560235047, 0.002491442096107851,
    -0.003751208507569241,  0.005370914553590064,   1.0052589676941592,
    3.0838856104922208};
inline constexpr double kErfinvDoubleFarTail[] = {
    -2.7109920616438573e-11, -2.555641816996525e-10,  1.5076572693500548e-09,
    -3.789465440126737e-09,  7.61570120807834e-09,    -1.496002662714924e-08,
    2.914795345090108e-08,   -6.771199775845234e-08,  2.2900482228026655e-07,
    -9.9298272942317e-07,    4.526062597223154e-06,   -1.968177810553167e-05,
    7.599527703001776e-05,   -0.00021503011930044477, -0.00013871931833623122,
    1.0103004648645344,      4.849906401408584};

// These are the coefficients of Moshier's rational function for (log(1 + x) - x + x^2 / 2) / x^3,
// as in Cephes.
inline constexpr double kLog1pNumerator[] = {
    4.5270000862445199635e-5, 0.49854102823193375972, 6.5787325942061044847, 29.911919328553073277,
    60.949667980987787058,    57.112963590585538103,  20.039553499201281260};
inline constexpr double kLog1pDenominator[] = {1.0,
                                               15.062909083469192043,
                                               83.047565967967209469,
                                               221.76239823732856465,
                                               309.09872225312059775,
                                               216.42788614495947685,
                                               60.118660497603843919};

// Returns the polynomials' argument, -log(1 - u^2), for u in (-1, 1). XLA rounds the square, which
// changes the tails, and this function does the same unless `accurate` is set.
template <class V>
V erfinv_argument(V u, bool accurate) {
  if (accurate) return -log((1 - u) * (1 + u));
  const V x = -rounded_to<LaneOf<V>>(u * u);
  if constexpr (sizeof(LaneOf<V>) == 4) {
    return -log(1 + x);
  } else {
    // XLA uses Moshier's function beyond the range that it was fitted to, which moves a draw by up
    // to 30 ulps.
    const V ratio = polynomial(x, kLog1pNumerator) / polynomial(x, kLog1pDenominator);
    return -select(x > -0.41421356237309504880, x + x * x * (x * ratio - 0.5), log(1 + x));
  }
}

template <class V>
V square_root(V x) {
  for (size_t lane = 0; lane < kLanes<LaneOf<V>>; ++lane) x[lane] = __builtin_sqrt(x[lane]);
  return x;
}

// Returns erfinv(u) / u, given w = erfinv_argument(u). Fewer than one draw in 250 lies in a tail.
inline Vec<float> erfinv_ratio(Vec<float> w) {
  const Vec<float> central = polynomial(w - 2.5f, kErfinvFloat);
  if (__builtin_expect(!any(w >= 5), true)) return central;
  return select(w >= 5, polynomial(square_root(w) - 3, kErfinvFloatTail), central);
}

inline Vec<double> erfinv_ratio(Vec<double> w) {
  const Vec<double> central = polynomial(w - 3.125, kErfinvDouble);
  if (__builtin_expect(!any(w >= 6.25), true)) return central;
  const Vec<double> root = square_root(w);
  const Vec<double> tail = select(w >= 16, polynomial(root - 5, kErfinvDoubleFarTail),
                                  polynomial(root - 3.25, kErfinvDoubleTail));
  return select(w >= 6.25, tail, central);
}

}  // namespace jmo::cpu::JMO_ISA
