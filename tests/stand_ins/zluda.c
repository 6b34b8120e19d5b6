/* The exports of ZLUDA's driver library and of HIP that anyattn calls. Built once for each, by the tests. */
#include <stdint.h>
#include <string.h>

#ifdef DRIVER
typedef struct { int code; void *value; } Result;
typedef struct { void *hip_stream; } Stream;

Result zluda_get_hip_object(void *object, int kind) {
    uintptr_t handle = (uintptr_t)object;
    if (kind != 1 || handle == 3) return (Result){400, 0};
    if (handle < 2) return (Result){0, 0};
    if (handle == 2) return (Result){0, (void *)2};
    return (Result){0, ((Stream *)object)->hip_stream};
}
#endif

#ifdef NIGHTLY
int zluda_get_nightly_flag(void) { return NIGHTLY; }
#endif

#ifdef HIP
int hipInit(unsigned flags) { return 0; }
int hipRuntimeGetVersion(int *version) { *version = 60241134; return 0; }

/* HIP is the name's offset in the struct, and PROPERTIES the function's name. Both differ between releases. */
int PROPERTIES(char *properties, int device) {
    if (device != 0) return 101;
    strcpy(properties, "AMD Radeon RX 7900 XT");
    strcpy(properties + HIP, "gfx1100");
    return 0;
}
#endif
