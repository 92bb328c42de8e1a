@echo off
:top
set "MORE="
set /p "pick=Which one? "
echo.
if "%pick%"=="1" goto small
if "%pick%"=="2" goto large
if "%pick%"=="3" (
    set "FILE=c c.gguf"
    set "MORE=-c 4096 -t 2"
    goto start
)
goto top
:small
set FILE=a.gguf
goto start
:large
set FILE=b.gguf
set MORE=-c 2048
:start
llama-server -m "%FILE%" %MORE%
