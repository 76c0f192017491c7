/* Preloaded by `make test-cuda`, so that autograd takes fake CUDA tensors without a driver. */
#include <stdlib.h>

/* Autograd keeps a queue for each device. Elsewhere torch must find none, or it would start them. */
signed char count_devices(void) __asm__("_ZN3c104cuda12device_countEv");
signed char count_devices(void) { return getenv("LIGHTRON_PRETEND_DEVICE") ? 8 : 0; }

/* Whether a device has a context. Autograd asks the driver before it picks a stream. */
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    (void)device;
    *flags = 0;
    *is_active = 1;
    return 0;
}
