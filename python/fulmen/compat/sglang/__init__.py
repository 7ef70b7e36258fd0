"""The forks of DeepGEMM and FlashMLA that SGLang 1.0 calls, where they differ from vLLM's."""
