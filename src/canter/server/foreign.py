"""What clients of llama.cpp, Ollama and vLLM may ask for: their names for Canter's options, and what Canter lacks."""

from canter.server.bodies import Unset, Unsupported

_USUAL_SAMPLERS = ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]

ALIASES = {
    "max_tokens": ("n_predict",),
    "repetition_window": ("repeat_last_n",),
    "reasoning_budget": ("reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"),
}

UNSET: Unset = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), (-1,)),
    **dict.fromkeys(("reasoning_budget", *ALIASES["reasoning_budget"]), (-1,)),
    **dict.fromkeys(("json_schema", "regex", "grammar", "cache_salt"), ("",)),
    "logit_bias": ([],),
    "n_predict": (-1, -2),
    "response_format": ({},),
}

UNSUPPORTED: Unsupported = {
    "adaptive_target": (-1,),
    "add_special_tokens": (True,),
    "allowed_token_ids": (),
    "bad_words": (),
    "best_of": (1,),
    "chat_template": (),
    "documents": (),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "grammar_lazy": (False,),
    "grammar_triggers": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": (),
    "logprob_token_ids": (),
    "lora": (),
    "min_keep": (0, 1),
    "min_tokens": (0,),
    "mirostat": (0,),
    "n_cmpl": (1,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "reasoning_budget_end_tag": (),
    "reasoning_budget_end_tags": (),
    "reasoning_budget_message": (),
    "reasoning_budget_start_tag": (),
    "reasoning_format": ("auto", "deepseek"),
    "repetition_detection": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "samplers": (_USUAL_SAMPLERS,),
    "skip_special_tokens": (True,),
    "stop_token_ids": (),
    "structured_outputs": (),
    "t_max_predict_ms": (-1, 0),
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "watermarking": (False,),
    "xtc_probability": (0,),
}
