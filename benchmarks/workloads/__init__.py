"""What is asked of the contenders: request files, lm-eval tasks, and generated look-alikes."""
