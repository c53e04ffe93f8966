/* Stand-ins, with the calling convention of Windows, for functions that each Python there has.

   They get the prefix `windows_`, as do the symbols of the kernels. So a kernel that names any other
   function fails to link. */

#include <math.h>
#include <sched.h>
#include <string.h>
#include <time.h>

#define EXPORT(type, name) __attribute__((ms_abi)) type windows_##name

/* kernel32.dll */
EXPORT(int, SwitchToThread)(void) { return sched_yield() == 0; }
EXPORT(unsigned long, GetTickCount64)(void) { return clock() / (CLOCKS_PER_SEC / 1000); }
/* This touches each page of a large stack frame, which Linux does not need. */
__asm__(".globl windows___chkstk\nwindows___chkstk: ret");

/* vcruntime140.dll */
EXPORT(void *, memset)(void *target, int byte, size_t size) { return memset(target, byte, size); }
EXPORT(void *, memcpy)(void *target, void *from, size_t size) { return memcpy(target, from, size); }

/* ucrtbase.dll */
#define UNARY(name) \
    EXPORT(double, name)(double x) { return name(x); } \
    EXPORT(float, name##f)(float x) { return name##f(x); }
#define BINARY(name) \
    EXPORT(double, name)(double x, double y) { return name(x, y); } \
    EXPORT(float, name##f)(float x, float y) { return name##f(x, y); }

UNARY(sin) UNARY(cos) UNARY(atan) UNARY(erf) UNARY(exp2)
UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint)
BINARY(pow) BINARY(fmod)
