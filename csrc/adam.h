// AdamW's arithmetic for one weight, on any device. The formulas are in maskedrl/ops/adam.py.
#pragma once

#include <cfloat>
#include <cmath>

#include "portable.h"
#include "view.h"

namespace maskedrl::adam {

// One parameter. Entry i of its state belongs to weight index[i], or to weight i if there is no index.
struct Slot {
  float* param;
  const float* grad;
  const Index* index;
  Index* step;
  float* exp_avg;
  float* exp_avg_sq;
  float* max_exp_avg_sq;    // null without AMSGrad
  float* ema;               // null without an average
  Index count;              // entries of state
  const float* importance;  // null without a penalty; this and the anchor are indexed like the weights
  const float* anchor;
};

struct Settings {
  double lr, beta1, beta2, eps, weight_decay, ema_decay, max_grad_norm;
  Index ema_every;
  bool maximize;
  const float* lr_tensor;  // replaces lr, unless null
  const float* grad_norm;  // null without clipping
};

// What all the weights of a parameter share in one step.
struct Factors {
  float grad_scale, decay, rate1, beta2, rate2, step_size, root_scale, eps;
  float ema_rate;  // zero in a step that leaves the average alone
};

MASKEDRL_PORTABLE Factors factors(const Settings& s, Index step) {
  const double lr = s.lr_tensor ? *s.lr_tensor : s.lr;
  const double clip = s.grad_norm ? s.max_grad_norm / (*s.grad_norm + 1e-6) : 1;
  const Index samples = step / s.ema_every;
  Factors f;
  f.grad_scale = float((clip > 1 ? 1 : clip) * (s.maximize ? -1 : 1));
  f.decay = float(1 - lr * s.weight_decay);
  f.rate1 = float(1 - s.beta1);
  f.beta2 = float(s.beta2);
  f.rate2 = float(1 - s.beta2);
  f.step_size = float(lr / (1 - pow(s.beta1, double(step))));
  f.root_scale = float(1 / sqrt(1 - pow(s.beta2, double(step))));
  f.eps = float(s.eps);
  f.ema_rate = samples == 0         ? 1
               : step % s.ema_every ? 0
                                    : float((1 - s.ema_decay) / (1 - pow(s.ema_decay, double(samples))));
  return f;
}

// The gradient of weight `at`, with the penalty's.
MASKEDRL_PORTABLE float gradient(const Slot& slot, Index at) {
  if (!slot.importance) return slot.grad[at];
  return slot.grad[at] + slot.importance[at] * (slot.param[at] - slot.anchor[at]);
}

// Updates both moments, and with Amsgrad the peak of the second. Returns the new weight.
template <bool Amsgrad>
MASKEDRL_PORTABLE float update(const Factors& f, float weight, float grad, float& mean, float& square,
                               float* peak) {
  const float g = grad * f.grad_scale;
  const float m = mean + (g - mean) * f.rate1;
  float v = square * f.beta2 + g * g * f.rate2;
  // Under zero gradients the mean would settle on a subnormal number, which is slow on many CPUs.
  mean = fabsf(m) < FLT_MIN ? 0 : m;
  square = v;
  if constexpr (Amsgrad) *peak = v = *peak > v ? *peak : v;
  return weight * f.decay - f.step_size * m / (sqrtf(v) * f.root_scale + f.eps);
}

MASKEDRL_PORTABLE float average(const Factors& f, float ema, float weight) {
  return weight - (weight - ema) * (1 - f.ema_rate);
}

}  // namespace maskedrl::adam
