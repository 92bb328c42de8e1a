[CmdletBinding()]
param(
    [Parameter(Mandatory = $false)][string]$Folder = (Join-Path $PSScriptRoot 'my models'),
    [ValidateRange(1, 65535)][int]$Size = 4 * 1KB,   # a comment
    [double]$Heat = 0.60,
    [string[]]$More = @()
)
<# llama-server not this #>
$file = "$Folder/模型.gguf"
$self = (Resolve-Path -LiteralPath $PSScriptRoot).Path
$o = [ordered]@{ Name = 'it''s'; Deep = @{ N = 2 }
    List = 'a', 'b' }
$list = @(
    '-m', $file
    '-c', ($Size + 1024); '-t', "$($o.Deep.N)"
) + $More
$list += '-a', ('{0}-{1}' -f $o.Name, $Size)
$grown = [System.Collections.Generic.List[string]]::new()
$grown.Add('x y')
$env:MINE = 'env'
& llama-server @list $o.List $grown $self (Split-Path -Parent $MyInvocation.MyCommand.Path)
llama-server $Heat 0.60 -ts 3,1 "a`"b" 'c$d' "e`$f" "${Size}k" $Size.ToString() $null $env:MINE "$list"
llama-server -ot 'blk\.(1|2)\.ffn=CPU' `
    '{"a": false}' ($o.List -join ',') ('1' + 2) (1 + '2') $list[1] $list.Count $Folder/b.gguf "" 2>$null
$exe = 'llama-server'
& $exe ('-x y' -split ' ') $o['Name'].ToUpper() --port=$Size
Start-Process -FilePath $exe -ArgumentList '-m "a b"', '-c', $Size -Wait -NoNewWindow
