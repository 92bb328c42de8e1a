@echo off
set MODE=fast
set "A="
if not "%~1"=="" set MODE=%~1
if /i "%MODE%"=="SLOW" (
    set A=slow
) else if /i "%MODE%"=="FAST" (
    set A=fast
) else (
    set A=neither
)
if not defined NOPE set A=%A% undefined
if defined MODE (set A=%A% defined) else (set A=%A% never)
set N=10
if %N% gtr 9 set A=%A% large
if %N% neq 10 set A=%A% never
goto over
set A=skipped
:over
call :start first 512
call :start "second one" 1024
for %%s in (1 2) do llama-server loop %%s
llama-server last
exit /b 0

:start
llama-server "%~1" %2 %A%
goto :eof
