/* Choosing a row's experts from its router's scores. */
#pragma once

#include "kernels.h"

enum { MOST_EXPERTS = 4096 };
typedef enum { SOFTMAX, SIGMOID_SCORES } Scoring;

typedef struct {
  size_t experts, chosen;
  size_t groups, chosen_groups; /* experts are chosen only from the groups whose best two have the most merit */
  Scoring scoring;
  bool renormalized; /* the chosen experts' shares add up to 1 */
  float scale, share_epsilon; /* the second is added to a sum of sigmoids before it divides them */
  const float *choice_bias;  /* [experts], or NULL: counts in the choice, and not in the shares */
  const float *expert_scale; /* [experts], or NULL */
} Router;

typedef struct {
  uint32_t expert;
  uint32_t pair; /* where this row lies among those grouped by expert; `route` leaves it alone */
  float share;
} Choice;

/* choices[chosen], in expert order. Ties go to the lower index. A score that is NaN makes every share NaN. */
void route(const Router *, const float *scores, Choice *choices);
