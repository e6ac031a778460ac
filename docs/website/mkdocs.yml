site_name: plainrl
site_description: Deep reinforcement learning, one readable file per algorithm
use_directory_urls: false
extra_css: [website/style.css]
theme:
  font: false # which would come from the network
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light }
markdown_extensions:
  - md_in_html
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } } # as GitHub's
nav:
  - The family tree: index.md
  - Install and run: files/README.md
  - basics.md
  - Learning values:
      - algorithms/vqn.md
      - algorithms/vsarsa.md
      - algorithms/pqn.md
      - algorithms/vdqn.md
      - algorithms/dqn.md
      - extensions.md
      - departures.md
      - algorithms/mdqn.md
  - Learning distributions:
      - algorithms/c51.md
      - algorithms/qr_dqn.md
      - algorithms/iqn.md
      - algorithms/fqf.md
  - Policy gradients:
      - algorithms/vpg.md
      - algorithms/vac.md
      - algorithms/a2c.md
      - algorithms/ppo.md
      - algorithms/ppo_lstm.md
      - GAIL: algorithms/gail.md
      - ACKTR: algorithms/acktr.md
      - ACER: algorithms/acer.md
  - Continuous control:
      - DDPG: algorithms/ddpg.md
      - TD3: algorithms/td3.md
      - SAC: algorithms/sac.md
      - HER: algorithms/her.md
      - MADDPG: algorithms/maddpg.md
  - Manual:
      - flags.md
      - envs.md
      - runs.md
      - tools.md
      - own-simulator.md
      - own-code.md
      - changing.md
      - unity.md
      - actors.md
      - scaling.md
      - results.md
      - performance.md
      - files/CHANGELOG.md
