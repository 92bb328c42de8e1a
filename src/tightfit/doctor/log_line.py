"""One line of a log: its text without the prefixes, and whether it reports a failure."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

_PREFIX = re.compile(
    r"(?:\s*(?:(?:[A-Z][a-z]{2} +\d+ [\d:.]+|\d{4}-\d\d-\d\dT\S+) \S+ [\w.@-]+\[\d+\]:"  # journal
    r"|\[?\d{4}[-/]\d\d[-/]\d\d[T ][\d:.,]+(?:Z|[+-][\d:]+)?\]?|\d\d:\d\d:\d\d[\d.]*"
    r"|(?:[\d.]+ [A-Z]|[DIWE])(?= |$)(?<![a-z] .)|\[[^\]\n]{1,40}\]|[\w.-]+ +\||stderr F|>)){0,4}+"
)
_LEVEL = re.compile(
    r"(?:^|[\d\]|:] )([DIWE])(?: |$)|(?i:\[ ?(d|i|w|e)(?:ebug|nfo|arn\w*|rror) ?\])"
)
_STAMP = re.compile(r"\b\d+\.\d\d\.\d{3}\.\d{3} [DIWE]\b")
_FROM_AN_ENGINE = re.compile(
    r"(?:llama_|llm_|ggml_|gguf_|common_|load_|print_info|system_info|sched_)\w*: "
    r"|(?:srv|slot|cmn) +[\w()]+: |build: +b?\d|(?:main|build_info|ninfer-serve): "
    r'|KV capacity \w+ resolved=|\{.*"schema_version"|(?:INFO|WARN|ERR) \[ *\w+\] '
)
_SPOKEN = re.compile(r"(?i)\s*(#|;|::|rem )|(.*?[|&;] *|\s*)(echo|grep|write-host) ")
# Prompts, answers, templates and a model's description may hold any words.
_QUOTING = re.compile(
    r"log_server_r\w*: +(request|response):|^data: \{|Parsed message: |launching slot ?: \{"
    r"|next token: |: - kv +\d+:|example_format|^\{[{%]|: general\.name +=|: loading model '"
)
_CRASH = re.compile(
    r"^(?:terminate called|libc\+\+abi: terminat|Traceback \(most recent|Abort(?:ed\b| trap)"
    r"|Segmentation fault|Bus error|Floating point exception|Trace/(?:BPT|breakpoint) trap|panic: "
    r"|段错误|已放弃|已中止|Speicherzugriffsfehler|Erreur de segmentation|Violación de segmento"
    r"|Ошибка сегментирования|Assertion failed|corrupted (?:size|double-linked)"
    r"|(?:double )?free(?:\(\)| or corruption)|(?:malloc\w*|realloc|munmap_chunk)\(\): "
    r"|\*\*\* \w+ \w+ detected"
    r"|#\d+ +0x[0-9a-f]+ in "  # a backtrace
    r"|\S+\.(?:c|cpp|cu|cuh|h|m):\d+: (?!warning|note|\d))"
    r"|\(core dumped\)|: line \d+: +\d+ (?:Segmentation|Abort|Bus error)|Assertion .{0,400} failed"
    r"|\bSIG(?:SEGV|ABRT|BUS|FPE)\b|code=dumped|status=\d+/(?:SEGV|ABRT|BUS|FPE|TRAP)"
    r"|\]: segfault at |\] (?:general protection|trap \w+)|0x[cC]0000[0-9a-fA-F]{3}\b"
    r"|exiting due to .{0,40}error|failed to create.context with model"
    # 130 and 143 follow Ctrl-C and a request to stop.
    r"|(?i:\bexit(?:ed)?(?: with)? (?:exit )?(?:code|status)|code=exited, status)[ :=(]+"
    r"(?!0\b|130\b|143\b)-?\d"
)
# A shell's report of a job that died. It goes on to repeat the command, with any pipe.
_JOB_DIED = re.compile(
    r"(?i)(?:zsh: |\[\d+\][ +-]+(?:\d+ +)?|[^\s#;:]+: line \d+: +\d+ )"
    r"(?:segmentation|abort|bus error|killed|illegal|floating|trace|IOT|exit (?!130|143)\d)"
    r"|fish: .*terminated by signal SIG(?!INT|TERM)"
)
_STARTS_AS_ERROR = re.compile(r"(?i:(?:fatal )?error|fatal):(?!\S)|[\w.]*[a-z](?:Error|Exception):")
_ERROR = re.compile(
    r"(?<![\w/.-])(?i:error|exception|fatal)(?::| while | in | code )|\b(?:ERR|ERROR|FATAL)\b"
    r'|[a-z](?:Error|Exception):|\{"error": ?[{"]|out of memory|No space left on device'
    r"|request: \w+ /\S* \S+ 50[02]\b|\b(?:CUDA|VK|UR_RESULT|ZE_RESULT)_ERROR_[A-Z]"
    r'|"level": ?"(?:error|fatal)"'
)
_FAILED = re.compile(r"(?i)(?<![\w/.-])(?:failed|failure|unable to|couldn't|could not)(?![\w/-])")
# Prose has these words too, so they count only in an engine's own line.
_ALARMING = re.compile(r"(?i)(?<= )(?:error|exception|aborting|aborted|crashed)(?=[ ,!]|\.*$)")
_TAGGED = re.compile(r"[\w:~ ()-]{1,40}: ")  # as a program's lines are, and prose is not
_HARMLESS = re.compile(r"of pinned memory")  # the engine then takes plain memory
_LONGEST = 4000

Trouble = Literal["crash", "error", "failed"]


@dataclass(frozen=True)
class LogLine:
    whole: str
    text: str
    level: str  # D, I, W or E, if the line has one

    @classmethod
    def of(cls, line: str) -> "LogLine":
        """Read a line. What a script only says or searches for is left empty."""
        if len(line) > _LONGEST:
            line = f"{line[: _LONGEST // 2]} {line[-_LONGEST // 2 :]}"
        text = _PREFIX.sub("", line, count=1)
        levels = _LEVEL.findall(line[: len(line) - len(text)])
        read = cls(line, text.strip(), "".join(levels[-1]).upper() if levels else "")
        is_spoken = _SPOKEN.match(line) and not (read.level or read.is_never_in_a_script)
        return cls("", "", "") if is_spoken else read

    @property
    def is_from_an_engine(self) -> bool:
        return bool(_FROM_AN_ENGINE.match(self.text) or _STAMP.search(self.whole, 0, 100))

    @property
    def is_never_in_a_script(self) -> bool:
        return self.is_from_an_engine or bool(
            _CRASH.match(self.text) or _STARTS_AS_ERROR.match(self.text) or self._reports_a_death
        )

    @property
    def _reports_a_death(self) -> bool:
        # A job's number looks like a prefix.
        return bool(_JOB_DIED.match(self.text) or _JOB_DIED.match(self.whole))

    @cached_property
    def says_nothing(self) -> bool:
        """Whether its words are no sign of a failure, whatever they are."""
        quotes = self.level == "D" or _QUOTING.search(self.text) or _HARMLESS.search(self.text)
        return bool(quotes) and self.level != "E"

    @cached_property
    def trouble(self) -> Trouble | None:
        if self.says_nothing or not self.text:
            return None
        if _CRASH.search(self.text) or self._reports_a_death:
            return "crash"
        if self.level == "E" or _ERROR.search(self.text):
            return "error"
        if self.is_from_an_engine and _ALARMING.search(self.text):
            return "failed"
        is_logged = self.level or _TAGGED.match(self.text)
        return "failed" if is_logged and _FAILED.search(self.text) else None
