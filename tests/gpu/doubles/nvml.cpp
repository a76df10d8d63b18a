// The double of NVML: counts of ECC errors, and one Xid if DOUBLE_XID names it.
#include <nvml.h>

#include <cstring>

#include "fake_gpu.h"

static unsigned long long watched;

nvmlReturn_t nvmlInit() { return NVML_SUCCESS; }
nvmlReturn_t nvmlShutdown() { return NVML_SUCCESS; }
nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t*) { return NVML_SUCCESS; }
nvmlReturn_t nvmlEventSetFree(nvmlEventSet_t) { return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* uuid, nvmlDevice_t*) {
  const char* start = fake::setting("DOUBLE_MIG", 0) ? "MIG-a" : "GPU-a";
  bool known =
      !strncmp(uuid, start, 5) && strlen(uuid) == 40 &&
      !strncmp(uuid + 6, "112233-4455-6677-8899-aabbccddee", 32);
  return known ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t, unsigned long long types, nvmlEventSet_t) {
  return watched = types, NVML_SUCCESS;
}

nvmlReturn_t nvmlEventSetWait(nvmlEventSet_t, nvmlEventData_t* event, unsigned) {
  static long xid = fake::setting("DOUBLE_XID", 0);
  if (!xid || !(watched & nvmlEventTypeXidCriticalError)) return NVML_ERROR_TIMEOUT;
  event->eventType = nvmlEventTypeXidCriticalError, event->eventData = xid;
  return xid = 0, NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t, nvmlMemoryErrorType_t type,
                                         nvmlEccCounterType_t, unsigned long long* count) {
  *count = type == NVML_MEMORY_ERROR_TYPE_UNCORRECTED ? fake::setting("DOUBLE_ECC", 0) : 0;
  return NVML_SUCCESS;
}
