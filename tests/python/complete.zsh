# Types $1 and a tab into an interactive zsh that has ./_tensorkeep, and prints the screen.
zmodload zsh/zpty
zpty shell zsh -f -i
zpty -w shell 'fpath=($PWD $fpath); autoload -U compinit; compinit -u -D; tensorkeep() {}; print ready$((1+1))'
zpty -r -m shell line '*ready2*'
zpty -w shell "$1"$'\t'
zpty -w shell exit
zpty -r shell || true
