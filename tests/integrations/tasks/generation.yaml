task: pets_generation
custom_dataset: !function pets.questions
test_split: test
output_type: generate_until
doc_to_text: question
doc_to_target: "{{choices[gold]}}"
generation_kwargs: {until: ["a", "\n\n"], do_sample: false, max_gen_toks: 10}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true}
