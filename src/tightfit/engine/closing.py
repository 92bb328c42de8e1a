"""Use the five seconds that Windows grants when the console closes or the user's session ends.

Windows tells of both on a thread of its own, and ends the process once that thread returns. So the
thread interrupts the main thread as Ctrl-Break does, and waits while that saves the conversations.
"""

import _thread
import signal
import sys
import threading

if sys.platform != "win32":

    def watch_for_closing() -> None:
        """Do nothing: SIGHUP and SIGTERM leave a process all the time that it needs."""

else:
    import ctypes
    from ctypes import wintypes

    _CLOSE, _LOGOFF, _SHUTDOWN = 2, 5, 6
    _WM_ENDSESSION, _GWLP_WNDPROC = 0x16, -4
    _BEFORE_THE_ENGINE = 0x300  # Windows ends higher levels first, and a program starts at 0x280
    _MESSAGE = (wintypes.HWND, wintypes.UINT, wintypes.WPARAM, wintypes.LPARAM)
    _kernel, _user = ctypes.WinDLL("kernel32"), ctypes.WinDLL("user32")
    _user.DefWindowProcW.argtypes, _user.DefWindowProcW.restype = _MESSAGE, wintypes.LPARAM
    _user.CreateWindowExW.restype = wintypes.HWND
    _closing = threading.Lock()

    def watch_for_closing() -> None:
        _kernel.SetProcessShutdownParameters(_BEFORE_THE_ENGINE, 0)
        _kernel.SetConsoleCtrlHandler(_on_console_event, True)
        threading.Thread(target=_keep_window, name="session's end", daemon=True).start()

    def _close() -> None:
        with _closing:  # held to the end, since a second interrupt would cut the saves off
            _thread.interrupt_main(signal.SIGBREAK)
            threading.Event().wait()

    def _console_event(event: int) -> bool:
        if event in (_CLOSE, _LOGOFF, _SHUTDOWN):
            _close()
        return False  # Ctrl-C and Ctrl-Break go on to Python's own handler

    def _message(window: int, message: int, first: int, second: int) -> int:
        if message == _WM_ENDSESSION and first:
            _close()
        return int(_user.DefWindowProcW(window, message, first, second))

    _on_console_event = ctypes.WINFUNCTYPE(wintypes.BOOL, wintypes.DWORD)(_console_event)
    _on_message = ctypes.WINFUNCTYPE(wintypes.LPARAM, *_MESSAGE)(_message)

    def _keep_window() -> None:
        """Keep a hidden window. With user32 loaded, only a window hears that the session ends."""
        place, parents = [0] * 4, [None] * 4
        if window := _user.CreateWindowExW(0, "STATIC", "tightfit", 0, *place, *parents):
            _user.SetWindowLongPtrW(wintypes.HWND(window), _GWLP_WNDPROC, _on_message)
            message = ctypes.byref(wintypes.MSG())
            while _user.GetMessageW(message, None, 0, 0) > 0:
                _user.DispatchMessageW(message)
