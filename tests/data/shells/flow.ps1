param([string]$Mode = 'fast', [switch]$Lock, [string]$Key)
$ErrorActionPreference = 'Stop'
function Get-Size($name) {
    if ($name -eq 'first') { return 512 }
    1024
}
function Start-It {
    param([string]$Name, [switch]$Loud)
    $own = if ($Loud) { 'loud' } else { 'quiet' }
    & llama-server $Name (Get-Size $Name) $own @a
}
$a = @()
if (-not $Mode) { throw 'no mode' }
if ($Mode -eq 'slow') { $a += 'slow' }
elseif ($Mode -like 'F*' -and -not $Lock) {
    $a += 'fast'
}
else { $a += 'neither' }
if ($Key) { $a += '--api-key', $Key }
if ([string]::IsNullOrEmpty($env:NOPE)) { $a += 'unset' }
$n = 3
if ($n -gt 2 -or $Lock) { $a += 'large' }
if ($n -in 1, 2) { $a += 'never' }
$a += switch ($n) { 1 { 'one' } 3 { 'three'; break } default { 'many' } }
function Set-Mine($n) { $a = 'mine'; $script:shared = $n }
Set-Mine 9
llama-server $n $shared
Start-It first
Start-It -Loud -Name second
foreach ($size in 1, 2, 3) {
    if ($size -eq 2) { continue }
    llama-server loop $size
}
try { llama-server last } catch { Write-Host 'no' } finally { $n = 0 }
