// The double of the CUDA driver: memory, one stream, and kernels run on the host.
#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <fstream>
#include <map>
#include <sstream>
#include <vector>

#include "fake_gpu.h"

struct CUctx_st {
  int gpu;
};
struct CUstream_st {};
struct CUevent_st {
  long recorded = 0, reached = 0;
};
struct CUmod_st {
  void* library;
  std::string real_image;
};
struct CUfunc_st {
  std::string name;
  fake::Bind* bind;
  int shared_limit = 48 << 10;
};

namespace {

thread_local CUcontext current;
CUstream_st the_stream;
std::deque<std::function<bool()>> queue;
CUresult sticky = CUDA_SUCCESS;
bool started;
long launches;
bool is_set_up;

// Sizes of live allocations by address, and freed addresses by size.
std::map<CUdeviceptr, size_t> live;
std::multimap<size_t, CUdeviceptr> freed;
size_t used, end = 4096;
// Sizes of pinned host allocations by address.
std::map<const char*, size_t> pinned;

std::vector<int> visible() {
  std::vector<int> gpus;
  int count = fake::setting("DOUBLE_GPUS", 4);
  if (const char* list = getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream words(list);
    for (std::string word; getline(words, word, ',');) {
      int gpu = isdigit(word[0]) ? stoi(word) : stoi(word.substr(5, 1), nullptr, 16);
      if (gpu >= count) break;
      gpus.push_back(gpu);
    }
  } else {
    for (int gpu = 0; gpu < count; gpu++) gpus.push_back(gpu);
  }
  return gpus;
}

size_t capacity() { return fake::setting("DOUBLE_MEMORY", fake::ARENA_BYTES / 2); }
int shared_limit() { return fake::setting("DOUBLE_SHARED", 99 << 10); }

CUresult advance() {
  while (!sticky && !queue.empty() && queue.front()()) queue.pop_front();
  return sticky ? sticky : queue.empty() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult later(CUstream stream, std::function<void()> work) {
  fake::enqueue(stream, [work] { return work(), true; });
  return sticky;
}

void mark(CUdeviceptr at, size_t bytes, char state) {
  memset(fake::allocated + ((char*)at - fake::arena) / 2, state, bytes / 2);
}

// Fresh memory holds NaNs, and is followed by an unallocated gap that catches overruns.
CUresult allocate(CUdeviceptr* out, size_t bytes, CUstream stream) {
  REQUIRE(bytes > 0, "an allocation of no bytes");
  if (used + bytes > capacity()) return CUDA_ERROR_OUT_OF_MEMORY;
  size_t room = (bytes + 511) / 256 * 256;
  if (auto spare = freed.extract(room)) {
    *out = spare.mapped();
  } else {
    REQUIRE(end + room < fake::ARENA_BYTES, "the double has run out of addresses");
    *out = (CUdeviceptr)fake::arena + end;
    end += room;
  }
  used += live[*out] = bytes;
  return later(stream, [at = *out, bytes] { mark(at, bytes, 1), memset((void*)at, 0xff, bytes); });
}

CUresult release(CUdeviceptr at, CUstream stream) {
  auto entry = live.extract(at);
  REQUIRE(entry, "a free of something that is not allocated");
  size_t bytes = entry.mapped();
  used -= bytes;
  freed.emplace((bytes + 511) / 256 * 256, at);
  return later(stream, [at, bytes] { mark(at, bytes, 0); });
}

}  // namespace

namespace fake {

static char* reserve(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return (char*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
}
char *arena = reserve(ARENA_BYTES), *allocated = reserve(ARENA_BYTES / 2);

void misuse(const char* format, ...) {
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  fprintf(stderr, "double: %s\n", text);
  _exit(70);
}

long setting(const char* name, long otherwise) {
  return getenv(name) ? atol(getenv(name)) : otherwise;
}

bool fails_at(const char* name, long call) { return setting(name, 0) == call; }

void note(const char* format, ...) {
  static const char* folder = getenv("DOUBLE_LOG");
  if (!folder) return;
  static FILE* file = fopen((folder + ("/" + std::to_string(getpid()))).c_str(), "w");
  va_list arguments;
  va_start(arguments, format);
  vfprintf(file, format, arguments);
  va_end(arguments);
  fputc('\n', file);
  fflush(file);
}

bool run_queue() { return advance() != CUDA_ERROR_NOT_READY; }

void end_set_up() { is_set_up = true; }

bool sees(int gpu) {
  auto gpus = visible();
  return std::count(gpus.begin(), gpus.end(), gpu);
}

int current_gpu() {
  REQUIRE(current, "a call from a thread with no current context");
  return current->gpu;
}

void enqueue(const void* stream, std::function<bool()> work) {
  current_gpu();
  REQUIRE(stream == &the_stream, "work outside the one stream, which nothing would order");
  queue.push_back(work);
}

void check_span(const void* at, size_t bytes, const char* what) {
  auto after = live.upper_bound((CUdeviceptr)at);
  bool within =
      after != live.begin() && (CUdeviceptr)at + bytes <= prev(after)->first + prev(after)->second;
  REQUIRE(within, "%s: %zu bytes are not within one allocation", what, bytes);
}

}  // namespace fake

CUresult cuDriverGetVersion(int* version) {
  *version = fake::setting("DOUBLE_DRIVER", 13000);
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned) {
  started = true;
  return visible().empty() ? CUDA_ERROR_NO_DEVICE : (CUresult)fake::setting("DOUBLE_INIT_ERROR", 0);
}

// The real NVRTC asks for this, to reach the driver's cache of compiled code.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_NOT_SUPPORTED ? "CUDA_ERROR_NOT_SUPPORTED" : "CUDA_ERROR_OTHER";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** words) {
  *words = error == CUDA_ERROR_ECC_UNCORRECTABLE ? "uncorrectable ECC error" : "the double cannot";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = visible().size();
  return started ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  REQUIRE(started && ordinal < (int)visible().size(), "there is no GPU %d", ordinal);
  *device = visible()[ordinal];
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  for (int i = 0; i < 16; i++) uuid->bytes[i] = i ? i * 0x11 : 0xa0 + device;
  uuid->bytes[15] ^= fake::setting("DOUBLE_HOST", 0);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice) {
  snprintf(name, length, fake::setting("DOUBLE_MIG", 0) ? "Test Double MIG 1g.10gb" : "Test Double");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  int architecture = fake::setting("DOUBLE_ARCHITECTURE", 86);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      *value = architecture / 10;
      break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      *value = architecture % 10;
      break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      *value = shared_limit();
      break;
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      *value = fake::setting("DOUBLE_POOLS", 1);
      break;
    default:
      fake::misuse("attribute %d is unknown to the double", attribute);
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = new CUctx_st{device};
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice) {
  *pool = nullptr;
  return fake::setting("DOUBLE_POOLS", 1) ? CUDA_SUCCESS : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute attribute, void*) {
  return attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  fake::current_gpu();
  return *stream = &the_stream, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream) {
  fake::note("wait");
  while (advance() == CUDA_ERROR_NOT_READY) usleep(1000);
  return sticky;
}

CUresult cuEventCreate(CUevent* event, unsigned) { return *event = new CUevent_st, CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return later(stream, [event, turn = ++event->recorded] { event->reached = turn; });
}

// The GPU gets no further than it must, so that work which the host forgets to wait for stays undone.
CUresult cuEventQuery(CUevent event) {
  while (!sticky && event->reached != event->recorded && queue.front()()) queue.pop_front();
  return sticky ? sticky : event->reached == event->recorded ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  while (cuEventQuery(event) == CUDA_ERROR_NOT_READY) usleep(1000);
  return sticky;
}

CUresult cuMemHostAlloc(void** at, size_t bytes, unsigned) {
  return pinned[(char*)(*at = malloc(bytes))] = bytes, CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  *total = capacity(), *free = capacity() - used;
  return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr* at, size_t bytes, CUstream stream) {
  return fake::setting("DOUBLE_POOLS", 1) ? allocate(at, bytes, stream) : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemFreeAsync(CUdeviceptr at, CUstream stream) { return release(at, stream); }
CUresult cuMemAlloc(CUdeviceptr* at, size_t bytes) { return allocate(at, bytes, &the_stream); }

CUresult cuMemFree(CUdeviceptr at) {
  REQUIRE(queue.empty(), "cuMemFree while work is pending");
  return release(at, &the_stream);
}

CUresult cuMemsetD8Async(CUdeviceptr at, unsigned char value, size_t bytes, CUstream stream) {
  fake::check_span((void*)at, bytes, "memset");
  return later(stream, [=] { memset((void*)at, value, bytes); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  fake::check_span((void*)to, bytes, "a copy to the device");
  // Pinned memory is read only when the GPU gets to the copy.
  if (auto found = pinned.find((const char*)from); found != pinned.end()) {
    REQUIRE(bytes <= found->second, "a copy from beyond a pinned buffer");
    fake::note("upload %zu pinned", bytes);
    return later(stream, [=] { memcpy((void*)to, from, bytes); });
  }
  fake::note("upload %zu", bytes);
  return later(stream, [=, staged = std::string((const char*)from, bytes)] {
    memcpy((void*)to, staged.data(), bytes);
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  fake::check_span((void*)from, bytes, "a copy from the device");
  fake::note("download %zu", bytes);
  later(stream, [=] { memcpy(to, (void*)from, bytes); });
  // A copy to ordinary memory blocks, even behind an all-reduce that will never end.
  while (advance() == CUDA_ERROR_NOT_READY) usleep(1000);
  return sticky;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  fake::check_span((void*)to, bytes, "the target of a copy");
  fake::check_span((void*)from, bytes, "the source of a copy");
  return later(stream, [=] { memcpy((void*)to, (void*)from, bytes); });
}

// The double of NVRTC gives the path of a library. What the real one gives cannot be run here, and
// is saved for the test to read.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  fake::current_gpu();
  const char* bytes = (const char*)image;
  if (bytes[0] == '/' && bytes[1] != '/') {
    *module = new CUmod_st{dlopen(bytes, RTLD_NOW), ""};
    REQUIRE((*module)->library, "%s", dlerror());
    return CUDA_SUCCESS;
  }
  size_t size = strlen(bytes);
  if (bytes[0] == ELFMAG0) {
    auto* header = (const Elf64_Ehdr*)image;
    size = std::max(header->e_shoff + header->e_shnum * header->e_shentsize,
                    header->e_phoff + header->e_phnum * header->e_phentsize);
  }
  *module = new CUmod_st{nullptr, std::string(bytes, size)};
  if (const char* path = getenv("DOUBLE_IMAGE")) std::ofstream(path) << (*module)->real_image;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  void* bind =
      module->library ? dlsym(module->library, (std::string("bind_") + name).c_str()) : nullptr;
  fake::note("kernel %s", name);
  *function = new CUfunc_st{name, (fake::Bind*)bind};
  return bind || module->real_image.find(name) != std::string::npos ? CUDA_SUCCESS
                                                                    : CUDA_ERROR_NOT_FOUND;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= shared_limit(),
          "attribute %d of a kernel cannot be %d", attribute, value);
  return function->shared_limit = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads,
                        unsigned tall, unsigned deep, unsigned shared, CUstream stream,
                        void** arguments, void**) {
  const char* name = function->name.c_str();
  if (!function->bind) return CUDA_ERROR_NOT_SUPPORTED;
  REQUIRE(x && y && z && x < 1u << 31 && y < 65536 && z < 65536, "%s: a grid of %u,%u,%u", name, x,
          y, z);
  REQUIRE(threads && threads % 32 == 0 && threads <= 1024 && tall * deep == 1, "%s: %u threads",
          name, threads);
  REQUIRE((int)shared <= function->shared_limit, "%s: %u bytes of shared memory", name, shared);
  fake::note("launch %s", name);
  if (!is_set_up) return later(stream, function->bind({{x, y, z}, threads, shared}, arguments));
  if (fake::fails_at("DOUBLE_KERNEL_HANG", ++launches)) fake::enqueue(stream, [] { return false; });
  bool is_bad_gpu = fake::setting("DOUBLE_BAD_GPU", -1) == current->gpu && launches == 20;
  if (fake::fails_at("DOUBLE_KERNEL_ERROR", launches) || is_bad_gpu)
    later(stream, [] { sticky = CUDA_ERROR_ECC_UNCORRECTABLE; });
  return later(stream, function->bind({{x, y, z}, threads, shared}, arguments));
}
