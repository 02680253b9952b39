task: pets_choice
custom_dataset: !function pets.questions
test_split: test
num_fewshot: 1
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: gold
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
  - {metric: acc_mutual_info, aggregation: mean, higher_is_better: true}  # sends empty contexts
