// Writes a draft head's logits, as llama.cpp computes them, to standard output. make_heads.py builds and runs it.
//
// run_head TARGET.gguf HEAD.gguf FIRST_GUESSES TOKEN...

#include <llama.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

using Row = std::vector<float>;

llama_context *open(const char *path, llama_context *target) {
    auto loading = llama_model_default_params();
    loading.load_mtp = true;
    auto *model = llama_model_load_from_file(path, loading);
    auto options = llama_context_default_params();
    options.n_threads = options.n_threads_batch = 1;
    options.type_k = options.type_v = GGML_TYPE_F32;
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    options.ctx_other = target;
    if (target && llama_model_n_layer_nextn(model)) options.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    auto *context = llama_init_from_model(model, options);
    llama_set_embeddings_nextn(context, true, target != nullptr);
    return context;
}

// Runs one row, and gives the hidden state that it leaves for a head. With no token, it runs EAGLE-3's fusion.
Row step(llama_context *context, llama_pos position, llama_token token, Row input, bool eagle) {
    auto *batch = llama_batch_ext_init(context);
    const llama_embd row{input.data(), 1, input.size()};
    if (token == LLAMA_TOKEN_NULL) {
        llama_batch_ext_add_embd(batch, 0, row);
    } else {
        llama_batch_ext_add_token(batch, 0, token);
        if (!input.empty()) (eagle ? llama_batch_ext_set_embd_token : llama_batch_ext_set_embd_state)(batch, 0, row);
    }
    llama_batch_ext_set_pos(batch, 0, &position);
    llama_batch_ext_set_output_logits(batch, 0, true);
    const auto kind = token == LLAMA_TOKEN_NULL ? LLAMA_PROCESS_TYPE_ENCODE : LLAMA_PROCESS_TYPE_DECODE;
    if (llama_process(context, kind, batch)) exit(1);
    llama_batch_ext_free(batch);
    const float *hidden = llama_get_embeddings_nextn(context);
    return Row(hidden, hidden + llama_model_n_embd(llama_get_model(context)));
}

void print_errors(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

int main(int count, char **arguments) {
    llama_log_set(print_errors, nullptr);
    auto *target = open(arguments[1], nullptr), *head = open(arguments[2], target);
    const int first_guesses = atoi(arguments[3]);
    char **tokens = arguments + 4;
    const int width = llama_model_n_embd(llama_get_model(target));
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(target)));
    const int32_t *first_layer = llama_model_target_layer_ids(llama_get_model(head));
    const std::vector<int> layers(first_layer, first_layer + llama_model_target_layer_ids_n(llama_get_model(head)));
    const bool eagle = !layers.empty();
    for (int layer : layers) llama_set_embeddings_layer_inp(target, layer, true);

    Row hidden;
    for (int position = 0; position < count - 5; position++) {
        if (position < first_guesses) {
            hidden = step(target, position, atoi(tokens[position]), {}, eagle);
            Row inputs;
            for (int layer : layers) {
                const float *input = llama_get_embeddings_layer_inp(target, layer);
                inputs.insert(inputs.end(), input, input + width);
            }
            if (eagle) hidden = step(head, position, LLAMA_TOKEN_NULL, inputs, eagle);
        }
        hidden = step(head, position, atoi(tokens[position + 1]), hidden, eagle);
        fwrite(llama_get_logits(head), sizeof(float), vocabulary, stdout);
    }
}
