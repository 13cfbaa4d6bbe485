# For Linux without root: Python 3.14, and the libraries that Blender and OpenGL need with no display.
# From this directory: conda env create -f environment.yml && conda activate activepose
name: activepose
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - make
  - git
  - mesalib
  - libegl
  - libegl-devel
  - libgl
  - libgl-devel
  - libxkbcommon
  - xorg-libsm
  - xorg-libxfixes
  - xorg-libxi
  - xorg-libxrender
  - xorg-libxxf86vm
  - pip:
      - --editable .[serve]
