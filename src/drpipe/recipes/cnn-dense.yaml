extends: cnn-only
description: Paper 1's baseline. The fine-tuned CNN with a deeper dense head.
features:
  cnn: {hidden: [512, 256]}  # the paper gives no widths
