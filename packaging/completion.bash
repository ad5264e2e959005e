# Bash completion for tegula. Commands, flags and their values are read from its help.
# shellcheck shell=bash

# Reads a command's help, and prints the words that may follow the argument $1, with "/" if a file may too.
_tegula_values() {
    awk -v previous="$1" '
        /^usage: / { forms = $4 }
        index($0, "  " previous " ") == 1 && $0 ~ /^  --[^ ]+ [^ ]/ { forms = $2 }
        /^[^ ]/ { heading = $1; takes_file[heading] = / file / }
        /^  [a-z0-9]/ { terms[heading] = terms[heading] " " $1 }
        END {
            for (i = split(forms, form, "|"); i > 0; i--)
                if (form[i] ~ /^[a-z0-9-]+$/) print form[i]
                else print terms[form[i]], (form[i] ~ /FILE/ || takes_file[form[i]] ? "/" : "")
        }'
}

_tegula() {
    local program=${1/#\~/$HOME} word=$2 previous=$3 command=${COMP_WORDS[1]} words=
    if ((COMP_CWORD == 1)) || [[ $command == help ]]; then
        words="--help --version $("$program" --help | awk '/^  [a-z]/ { print $1 }')"
    elif [[ $word == -* ]]; then
        words=$("$program" "$command" --help 2>/dev/null | awk '/^  --/ { print $1 }')
    elif [[ $previous != = && ${COMP_WORDS[COMP_CWORD]} != = ]]; then
        words=$("$program" "$command" --help 2>/dev/null | _tegula_values "$previous")
    fi
    mapfile -t COMPREPLY < <(compgen -W "${words//\//}" -- "$word")
    # With no match at all, the shell offers the files itself.
    if [[ $words == */* && ${#COMPREPLY[@]} -gt 0 ]]; then
        compopt -o filenames 2>/dev/null || true
        mapfile -t -O "${#COMPREPLY[@]}" COMPREPLY < <(compgen -f -- "$word")
    fi
}

complete -o default -F _tegula tegula
