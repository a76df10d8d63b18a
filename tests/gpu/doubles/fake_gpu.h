// The simulated GPU that the doubles share. It lives in the double of libcuda.
//
// Work is queued and done only when the host waits or starts a collective, so a result
// that is read too early is wrong.
// A call that breaks a library's documented rules prints `double: …` and ends the process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

namespace fake {

[[noreturn]] void misuse(const char* format, ...) __attribute__((format(printf, 1, 2)));
#define REQUIRE(condition, ...) ((condition) ? (void)0 : fake::misuse(__VA_ARGS__))

// An integer from the environment, through which tests describe the host.
long setting(const char* name, long otherwise);
// Whether this is the call that the variable asks to go wrong, counting from 1.
bool fails_at(const char* name, long call);
// Appends a line to this process's file in the folder DOUBLE_LOG, if there is one.
void note(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Starts the count of launches by which tests choose one to go wrong.
void end_set_up();
// Whether this process is shown the GPU with this physical number.
bool sees(int gpu);
// The physical number of the GPU whose context is current on this thread.
int current_gpu();
// Queues work, which is called until it says that it is done.
void enqueue(const void* stream, std::function<bool()> work);
// Does the queued work until some has to wait, and says whether all is done.
bool run_queue();
// Ends the process unless these bytes lie within one live allocation.
void check_span(const void* at, size_t bytes, const char* what);

// Device memory is one range of addresses, with a flag for each two bytes that are allocated.
constexpr size_t ARENA_BYTES = size_t{16} << 30;
extern char *arena, *allocated;

struct Launch {
  unsigned blocks[3], threads, shared_bytes;
};
// A module that the double of NVRTC builds exports one of these for each kernel, as `bind_NAME`.
// It copies the arguments, and returns the work to queue.
using Bind = std::function<void()>(const Launch& launch, void** arguments);

}  // namespace fake
