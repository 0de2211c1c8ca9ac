description: Frozen DINOv2 and ConvNeXt at 448 px, or a trained network on thousands of images.
features:
  dinov2:
    kind: embedding
    backbone: vit_small_patch14_dinov2.lvd142m
    size: 448
    stages: [8]  # a middle block keeps the small lesions that the last one abstracts away
    pooling: [mean, max, min, std, token]
  convnext:
    kind: embedding
    backbone: convnext_tiny.fb_in22k
    size: 448
    enhance: [flatten]  # a second view of the eye, without the camera's lighting and colour
    stages: [-2, -1]
classifiers:
  ridge: {kind: kernel-ridge, space: {link: softmax}}
plans:
  - {recipe: fine-tuned-gpu, min_images: 5000, gpu: true}
  - {recipe: detectors, min_images: 10000}
