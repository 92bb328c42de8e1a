$pick = Read-Host 'Which one'
Write-Host ''
$more = @()
switch ($pick) {
    '1' { $file = 'a.gguf' }
    '2' { $file = 'b.gguf'; $more = '-c', 2048 }
    '3' { $file = 'c c.gguf'; $more = '-c', 4096, '-t', 2 }
    default { exit 1 }
}
if ($pick -eq '3') { $more += '-np', 1 }
& llama-server -m $file @more
