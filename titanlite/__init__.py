"""Pretraining of Llama and Qwen models. The public interface is the command line and the config."""
