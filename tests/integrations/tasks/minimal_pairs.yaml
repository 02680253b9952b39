task: pets_minimal_pairs
custom_dataset: !function pets.minimal_pairs
test_split: test
output_type: multiple_choice
doc_to_text: ""
doc_to_choice: "{{[sentence_good, sentence_bad]}}"
doc_to_target: 0
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
