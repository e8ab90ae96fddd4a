without_secrets() {
    local line name value values=() assignment='^(.*[A-Z_]*(TOKEN|SECRET|PASSWORD|_KEY)=)[^ ]{6,}(.*)$'
    for name in $(compgen -e); do
        value=${!name}
        case $name in {{ secrets }}) ;; *) continue ;; esac
        if [ ${#value} -ge 6 ]; then values+=("$value" "${value//\'/\'\\\'\'}"); fi
    done
    while IFS= read -r line || [ -n "$line" ]; do
        for value in "${values[@]}"; do line=${line//"$value"/[secret]}; done
        if [[ $line =~ $assignment ]]; then line=${BASH_REMATCH[1]}[secret]${BASH_REMATCH[3]}; fi
        printf '%s\n' "$line"
    done
}
exec 208>&1 209>&2 > >(without_secrets) 2>&1
trap 'set +x; exec >&208 2>&209; sleep 1' EXIT # Or the job could end before its last words are written.
{{ setup }}
set +x
exec >&208 2>&209 208>&- 209>&-
trap - EXIT
