// What llama.cpp's own prediction head makes of a text: head_logits MODEL OUT ID...
// Row p pairs the model's hidden state at p with token p + 1. OUT gets the float32 logits of every row.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "llama.h"

int main(int count, char **arguments) {
  std::vector<llama_token> ids;
  for (int i = 3; i < count; i++) ids.push_back(atoi(arguments[i]));
  llama_model_params loading = llama_model_default_params();
  loading.load_mtp = true;
  llama_model *model = llama_model_load_from_file(arguments[1], loading);
  llama_context_params options = llama_context_default_params();
  options.type_k = options.type_v = GGML_TYPE_F32;
  options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  options.n_threads = options.n_threads_batch = 1;
  llama_context *trunk = llama_init_from_model(model, options);
  options.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
  llama_context *head = llama_init_from_model(model, options);
  llama_set_embeddings_nextn(trunk, true, false);
  const int rows = (int)ids.size() - 1;
  if (llama_decode(trunk, llama_batch_get_one(ids.data(), rows))) return 1;

  llama_batch_ext *batch = llama_batch_ext_init(head);
  const size_t width = llama_model_n_embd(model);
  for (int row = 0; row < rows; row++) {
    const llama_pos position[4] = {row + 1, row + 1, row + 1, 0};
    const int32_t index = llama_batch_ext_add_token(batch, 0, ids[row + 1]);
    llama_batch_ext_set_pos(batch, index, position);
    llama_batch_ext_set_embd_state(batch, index, {llama_get_embeddings_nextn(trunk) + row * width, 1, width});
    llama_batch_ext_set_output_logits(batch, index, true);
  }
  if (llama_process(head, LLAMA_PROCESS_TYPE_DECODE, batch)) return 1;
  FILE *out = fopen(arguments[2], "wb");
  for (int row = 0; row < rows; row++)
    fwrite(llama_get_logits_ith(head, row), sizeof(float), llama_vocab_n_tokens(llama_model_get_vocab(model)), out);
  return fclose(out);
}
