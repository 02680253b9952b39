include: generation.yaml
task: pets_samples
repeats: 3
generation_kwargs: {until: ["\n\n"], do_sample: true, temperature: 1.0, max_gen_toks: 8}
