"""The inference engine inside a worker: the scheduler, the KV cache, the models, the kernels and sampling.

Start at builder.py, which assembles an `Engine`. core/ decides what each step computes, and executor/ runs the step.
"""
