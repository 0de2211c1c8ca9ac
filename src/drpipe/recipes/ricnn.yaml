description: Paper 4. Gabor maps, SMOTE and a standard scaler into a small CNN.
# The paper uses Messidor's four grades; this recipe takes the scale of the labels that it is given.
features:
  # The maps are averaged down to 28 x 28, so that SMOTE can hold them all in memory.
  maps: {kind: gabor, enhance: [grey], maps: 28}
  ricnn: {kind: ricnn, input: maps, epochs: 20, patience: 5, schedule: plateau}
balance_networks: smote  # after the split, on the rows that the network learns from
classifiers:
  head: {kind: head}
grade_by: vote
fellow_eye: false
