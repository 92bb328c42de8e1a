@echo off
setlocal EnableDelayedExpansion
set "FILE=my models\demo-Q4_K_M.gguf"
set SPLIT=-a   b
set QUOTED="c d"
set /a SIZE=4*1024
set /a SIZE+=1024
set "LIST=one"
set "LIST=!LIST! two"
rem llama-server not this
:: llama-server nor this
llama-server "%FILE%" %SPLIT% "%SPLIT%" %QUOTED% %size% !LIST! "" 100%% %*
llama-server "%FILE:Q4=Q8%" "%FILE:~0,2%" "%FILE:~-4%" "%FILE:~3,-5%" a^&b "c&d" "{\"a\": 1}" e\f "g\\"
llama-server -ot "blk\.(1|2)\.ffn=CPU" ^
    -ts 3,1 ^
    -t 8 2>nul
set LATE=old
if "%LATE%"=="old" (
    set LATE=new
    llama-server %LATE% !LATE!
)
llama-server %LATE%& llama-server again
