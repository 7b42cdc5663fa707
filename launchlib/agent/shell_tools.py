"""Interactive start-up files define `conda` and `module`; a plain shell has to be told where they are."""

DEFINE_TOOLS = """\
type module >/dev/null 2>&1 || module() {
  unset -f module
  for f in /etc/profile.d/lmod.sh /etc/profile.d/modules.sh /etc/profile.d/z00_lmod.sh; do
    if [ -r "$f" ]; then . "$f"; break; fi
  done
  module "$@"
}
conda() {
  unset -f conda
  for f in "${CONDA_EXE-}" "$(command -v conda)" \\
    ~/miniconda3/bin/conda ~/miniforge3/bin/conda ~/anaconda3/bin/conda /opt/conda/bin/conda
  do
    if [ -x "$f" ]; then eval "$("$f" shell.posix hook)"; conda "$@"; return; fi
  done
  echo "found no conda; start activate with: source CONDA_FOLDER/etc/profile.d/conda.sh &&" >&2
  return 127
}
micromamba() {
  unset -f micromamba
  for f in "${MAMBA_EXE-}" "$(command -v micromamba)" ~/.local/bin/micromamba ~/micromamba/bin/micromamba; do
    if [ -x "$f" ]; then eval "$("$f" shell hook -s bash)"; "${f##*/}" "$@"; return; fi
  done
  echo 'found no micromamba; start activate with: eval "$(FOLDER/micromamba shell hook -s bash)" &&' >&2
  return 127
}
mamba() {
  # It lies beside conda, in every release, and shares its environments.
  case $1 in activate | deactivate) conda "$@" ;; *) command mamba "$@" ;; esac
}
"""
