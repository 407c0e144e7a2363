"""Lists what kvsim knows of a `quantization_config`, in order to name whatever else a config has."""

from kvsim.models.reading.fields import ConfigFields

UNQUANTIZED_MODULE_KEYS = (
    "exclude_modules",
    "ignore",
    "modules_to_not_convert",
    "ignored_layers",
    "exclude",
    "llm_int8_skip_modules",
)
"""The keys under which different tools list the modules that are not quantized."""

_KNOWN_METHODS = frozenset(
    [
        *("fp8", "fbgemm_fp8", "deepseek_v4_fp8", "mxfp8", "mxfp4", "gpt_oss_mxfp4", "nvfp4"),
        *("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed"),
        *("compressed-tensors", "compressed_tensors", "quark", "bitsandbytes"),
        *("gptq", "gptq_marlin", "awq", "awq_marlin", "auto-round", "intel/auto-round"),
    ]
)
# kvsim works the sizes out from these.
_KEYS_THAT_GIVE_SIZES = frozenset(
    [
        *UNQUANTIZED_MODULE_KEYS,
        *("quant_method", "quant_algo", "format", "expert_dtype", "kv_cache_scheme", "kv_cache_quant_algo"),
        *("bits", "w_bit", "group_size", "q_group_size", "sym", "zero_point", "has_zero_point", "data_type"),
        *("load_in_4bit", "load_in_8bit", "bnb_4bit_use_double_quant", "global_quant_config"),
        *("config_groups", "quantized_layers", "dynamic", "extra_config", "layer_quant_config"),
        *("modules_in_block_to_quantize", "targets", "weights", "num_bits", "type", "symmetric"),
    ]
)
_KEYS_THAT_CHANGE_NO_SIZE = frozenset(
    [
        # These say who made the checkpoint, and how it was calibrated.
        *("producer", "version", "meta", "autoround_version", "quantization_status", "global_compression_ratio"),
        *("dataset", "tokenizer", "model_seqlen", "batch_size", "pad_token_id", "nsamples", "seqlen", "iters", "lr"),
        *("damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "cache_block_outputs"),
        *("minmax_lr", "enable_minmax_tuning", "enable_quanted_input", "gradient_accumulate_steps", "amp"),
        *("low_gpu_mem_usage", "observer", "observer_kwargs", "algo_config", "quant_mode", "llm_int8_threshold"),
        *("model_name_or_path", "model_file_base_name", "module_name_preceding_first_block", "block_name_to_quantize"),
        # These concern activations, which are not stored.
        *("activation_scheme", "activation_scale_ub", "input_activations", "output_activations", "pre_quant_scale"),
        *("act_bits", "act_group_size", "act_sym", "act_dynamic", "act_data_type", "transform_config"),
        # These give the order or the packing of the same bits, or choose a kernel.
        *("desc_act", "actorder", "act_group_aware", "checkpoint_format", "pack_dtype", "pack_impl", "packing_format"),
        *("fmt", "scale_fmt", "export", "backend", "use_exllama", "exllama_config", "use_cuda_fp16", "disable_exllama"),
        *("max_input_length", "do_fuse", "fuse_max_seq_len", "modules_to_fuse", "run_compressed", "is_marlin_format"),
        *("_load_in_4bit", "_load_in_8bit", "bnb_4bit_compute_dtype", "bnb_4bit_quant_type", "bnb_4bit_quant_storage"),
        # A scale for a whole block, row or tensor adds too little to matter.
        *("weight_block_size", "block_structure", "strategy", "scale_dtype", "zp_dtype", "awq_block_size"),
        # Quark stores scales for the cache, but an engine uses them only if it is told to cache in fp8.
        *("kv_cache_quant_config", "kv_cache_post_rope", "softmax_quant_spec"),
    ]
)


def unknown_settings(settings: ConfigFields) -> list[str]:
    """Return the names of the settings that are in use, at the top or for some modules, and that kvsim does not know.

    A method that kvsim does not know is given along with its key.
    """
    sections = [settings]
    for key in ("config_groups", "quantized_layers", "dynamic", "extra_config"):
        sections += [settings.section(key).section(name) for name in settings.section(key).values]
    sections += [section.section("weights") for section in sections[1:]]

    keys_in_use = {key: None for section in sections for key, value in section.values.items() if value}
    unknown = [key for key in keys_in_use if key not in _KEYS_THAT_GIVE_SIZES | _KEYS_THAT_CHANGE_NO_SIZE]
    method = settings.get("quant_method")
    if method and str(method).lower() not in _KNOWN_METHODS:
        unknown.insert(0, f"quant_method {method!r:.40}")
    return unknown
