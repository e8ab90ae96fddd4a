without_secrets() {
    local line name values=()
    for name in {{ secrets }} $(compgen -e -X '!*_@(TOKEN|API_KEY)'); do
        name=${!name-}
        if [ ${#name} -ge 6 ]; then values+=("$name" "${name//\'/\'\\\'\'}"); fi
    done
    while IFS= read -r line || [ -n "$line" ]; do
        for name in "${values[@]}"; do line=${line//"$name"/[secret]}; done
        printf '%s\n' "$line"
    done
}
exec 208>&1 209>&2 > >(shopt -s extglob; without_secrets) 2>&1
trap 'set +x; exec >&208 2>&209; sleep 1' EXIT # Or the job could end before its last words are written.
{{ setup }}
set +x
exec >&208 2>&209 208>&- 209>&-
trap - EXIT
