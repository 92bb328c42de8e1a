#!/usr/bin/env bash
while true; do
    read -r -p "Which one? " pick
    case "$pick" in
        1) FILE=a.gguf; MORE=(); break ;;
        2|b) FILE=b.gguf; MORE=(-c 2048); break ;;
        3) FILE="c c.gguf"; MORE=(-c 4096 -t 2); break ;;
        q) exit ;;
    esac
done
[ "$pick" = 3 ] && MORE+=(-np 1)
llama-server -m "$FILE" "${MORE[@]}"
