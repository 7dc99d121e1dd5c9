#include "operators/routing.h"

#include <math.h>

static float sigmoid_of(float score) { return 1 / (1 + expf(-score)); }

/* Marks the best few of those that are `open`, by insertion into a list that is sorted by merit. */
static void mark_best(const float *merits, size_t count, const bool *open, size_t each, size_t wanted, bool *marked) {
  uint32_t best[MOST_EXPERTS + 1];
  size_t listed = 0;
  for (uint32_t i = 0; i < count; i++) {
    marked[i] = false;
    if (open && !open[i / each]) continue;
    size_t at = listed;
    for (; at && merits[i] > merits[best[at - 1]]; at--) best[at] = best[at - 1];
    best[at] = i;
    listed = smaller(listed + 1, wanted);
  }
  for (size_t i = 0; i < listed; i++) marked[best[i]] = true;
}

static float best_two(const float *merits, size_t count) {
  float first = -INFINITY, second = -INFINITY;
  for (size_t i = 0; i < count; i++) {
    second = fmaxf(second, fminf(first, merits[i]));
    first = fmaxf(first, merits[i]);
  }
  return first + second;
}

static void mark_experts(const Router *router, const float *scores, bool *marked) {
  float merits[MOST_EXPERTS], group_merits[MOST_EXPERTS / 2];
  bool open[MOST_EXPERTS / 2];
  size_t expert = 0;
  do {
    merits[expert] = router->scoring == SOFTMAX ? scores[expert] : sigmoid_of(scores[expert]);
    if (router->choice_bias) merits[expert] += router->choice_bias[expert];
  } while (++expert < router->experts);
  const size_t members = router->experts / router->groups;
  const bool is_grouped = router->chosen_groups < router->groups;
  if (is_grouped) {
    for (size_t group = 0; group < router->groups; group++) group_merits[group] = best_two(merits + group * members, members);
    mark_best(group_merits, router->groups, NULL, 1, router->chosen_groups, open);
  }
  mark_best(merits, router->experts, is_grouped ? open : NULL, members, router->chosen, marked);
}

void route(const Router *router, const float *scores, Choice *choices) {
  bool marked[MOST_EXPERTS];
  mark_experts(router, scores, marked);
  const bool softmax = router->scoring == SOFTMAX;
  float top = scores[0], total = 0;
  for (size_t expert = 0; expert < router->experts; expert++)
    if (scores[expert] > top || isnan(scores[expert])) top = scores[expert];
  Choice *next = choices;
  for (uint32_t expert = 0; expert < router->experts; expert++) {
    if (!marked[expert] && (router->renormalized || !softmax)) continue;
    const float share = softmax ? expf(scores[expert] - top) : sigmoid_of(scores[expert]);
    total += share;
    if (marked[expert]) next->expert = expert, next++->share = share;
  }
  if (!softmax) total = isnan(top) ? top : router->renormalized ? total + router->share_epsilon : 1;
  for (Choice *choice = choices; choice < next; choice++)
    choice->share = choice->share / total * router->scale * (router->expert_scale ? router->expert_scale[choice->expert] : 1);
}
