"""Launch lines that were written for llama-server, vLLM, Lucebox, TensorFold or ds4."""
