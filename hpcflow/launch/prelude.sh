# Functions for the script that makes a task's software ready. Sourced by bash.

# Batch jobs and cron often lack the `module` function of a login shell.
hpcflow_find_module() {
    local file
    for file in "${MODULESHOME:+$MODULESHOME/init/bash}" /etc/profile.d/*{lmod,modules}.sh \
        /usr/share/{lmod/lmod,modules,Modules}/init/bash; do
        type module >/dev/null 2>&1 && return
        [[ ! -r $file ]] || source "$file"
    done
    return 0
}

hpcflow_conda() {
    local lines file
    if type -P "${CONDA_EXE:-conda}" >/dev/null; then
        lines=$(command "${CONDA_EXE:-conda}" shell.posix activate "$1") && eval "$lines"
    elif type -P "${MAMBA_EXE:-micromamba}" >/dev/null; then
        lines=$(command "${MAMBA_EXE:-micromamba}" shell activate --shell bash "$1") && eval "$lines"
    elif [[ -d $1/conda-meta ]]; then
        export CONDA_PREFIX=$1 PATH=$1/bin:$PATH
        for file in "$1"/etc/conda/activate.d/*.sh; do [[ ! -r $file ]] || source "$file"; done
    else
        echo "There is no conda or micromamba on the PATH. Load its module, or give the environment's path."
        return 1
    fi
}

hpcflow_describe() {
    printf '%s ' "$(ulimit -Ss)" "$(ulimit -Sl)" "$(ulimit -Sc)" "$(ulimit -Sn)"
    printf '\0'
    /usr/bin/env -0
}
