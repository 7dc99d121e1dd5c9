#include "operators/routing.h"

#include <math.h>

static float sigmoid_of(float score) { return 1 / (1 + expf(-score)); }

/* The best few, by insertion into a list that is sorted by merit. */
static void mark_best(const Router *router, const float *scores, bool *marked) {
  struct {
    float merit;
    uint32_t expert;
  } best[MOST_EXPERTS + 1];
  for (uint32_t expert = 0; expert < router->experts; expert++) {
    float merit = router->scoring == SOFTMAX ? scores[expert] : sigmoid_of(scores[expert]);
    if (router->choice_bias) merit += router->choice_bias[expert];
    size_t at = smaller(expert, router->chosen);
    for (; at && merit > best[at - 1].merit; at--) best[at] = best[at - 1];
    best[at].merit = merit;
    best[at].expert = expert;
    marked[expert] = false;
  }
  for (size_t i = 0; i < router->chosen; i++) marked[best[i].expert] = true;
}

void route(const Router *router, const float *scores, Choice *choices) {
  bool marked[MOST_EXPERTS];
  mark_best(router, scores, marked);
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
  if (!softmax) total = isnan(top) ? top : router->renormalized ? total + 1e-6f : 1;
  for (Choice *choice = choices; choice < next; choice++)
    choice->share = choice->share / total * router->scale * (router->expert_scale ? router->expert_scale[choice->expert] : 1);
}
