// The double of NCCL. Processes on one host communicate through a mapped file, whose name is in
// the unique id.
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "fake_gpu.h"

namespace {

constexpr int MAX_WORLD = 64;

// An all-reduce has a `count`. A group of sends has a count and an offset for each receiver.
struct Message {
  size_t count, counts[MAX_WORLD], offsets[MAX_WORLD];
  ncclDataType_t type;
  alignas(8) char bytes[32 << 20];
};

// Calls alternate between two messages, since a rank can be at most one call ahead.
struct RankSlot {
  std::atomic<int> joined;
  int gpu, host;
  std::atomic<long> sent;
  Message messages[2];
  // For each peer, how many sends to it have been posted, and how many of those it has taken.
  std::atomic<long> posted[MAX_WORLD], taken[MAX_WORLD];
  Message outbox;
};

struct Transfer {
  bool is_send;
  void* buffer;
  size_t count;
  ncclDataType_t type;
  int peer;
  ncclComm_t comm;
  cudaStream_t stream;
};

bool in_group = false;
std::vector<Transfer> group;
const char* last_warning = "";

struct Bf16 {
  uint16_t bits;
  operator float() const { return __builtin_bit_cast(float, (uint32_t)bits << 16); }
  Bf16(float x = 0) {
    uint32_t all = __builtin_bit_cast(uint32_t, x);
    bits = x != x ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
  void operator+=(Bf16 other) { *this = Bf16((float)*this + (float)other); }
};

const char* name_of(ncclDataType_t type) {
  return type == ncclInt64 ? "i64" : type == ncclFloat32 ? "f32" : type == ncclFloat16 ? "f16" : "bf16";
}

size_t size_of(ncclDataType_t type) {
  REQUIRE(type == ncclInt64 || type == ncclFloat32 || type == ncclFloat16 || type == ncclBfloat16,
          "a type that the double does not have");
  return type == ncclInt64 ? 8 : type == ncclFloat32 ? 4 : 2;
}

ncclResult_t warn(ncclResult_t result, const char* words) {
  last_warning = words;
  const char* path = getenv("NCCL_DEBUG") ? getenv("NCCL_DEBUG_FILE") : nullptr;
  if (FILE* log = path ? fopen(path, "w") : nullptr)
    fprintf(log, "NCCL WARN %s\n", words), fclose(log);
  return result;
}

}  // namespace

struct ncclComm {
  RankSlot* slots;
  int rank, world, gpu;
  long calls = 0, groups = 0;
  bool aborted = false, blocks = false;
  ncclResult_t error = ncclSuccess;
  // The call that is in progress. It advances each time that the host asks, and says when it is done.
  std::function<bool()> in_progress;

  ncclResult_t begin(std::function<void()> call) {
    REQUIRE(!in_progress, "a call while another is in progress");
    if (blocks) return call(), ncclSuccess;
    in_progress = [call, asked = 0]() mutable { return asked++ ? call(), true : false; };
    return ncclInProgress;
  }

  template <class T>
  void sum(long call, T* out, size_t count) const {
    // The switch's order changes from call to call.
    bool nvls = fake::setting("DOUBLE_NVSWITCH", 0) && fake::setting("NCCL_NVLS_ENABLE", 2);
    bool is_broken = fake::setting("DOUBLE_BAD_NVSWITCH", 0) && world > 2;
    size_t shift = nvls ? call * 2654435761u >> 16 : 0;
    for (size_t i = 0; i < count; i++) {
      out[i] = 0;
      // As in a ring, each element's sum starts at another rank.
      for (int turn = 0; turn < world; turn++) {
        out[i] += ((T*)slots[(i + shift + turn) % world].messages[call % 2].bytes)[i];
      }
    }
    if (nvls && is_broken) out[count - 1] += 1;
  }
};

ncclResult_t ncclGetVersion(int* version) {
  return *version = fake::setting("DOUBLE_NCCL", 23007), ncclSuccess;
}
const char* ncclGetLastError(ncclComm_t) { return last_warning; }

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "invalid usage";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  // The name comes last, so that an id that is cut short does not work.
  memset(id, 0, sizeof *id);
  char* name = strcpy(id->internal + 100, "/dev/shm/nccl-double-XXXXXX");
  return close(mkstemp(name)), ncclSuccess;
}

static ncclResult_t refusal_to_join(const RankSlot* slots, int world) {
  bool sharing = fake::setting("DOUBLE_NCCL", 23007) >= 23000 &&
                 fake::setting("NCCL_MULTI_RANK_GPU_ENABLE", 0);
  for (int a = 0; a < world; a++) {
    if (fake::setting("DOUBLE_ISOLATED", 0) && !fake::sees(slots[a].gpu))
      return warn(ncclUnhandledCudaError, "Cuda failure 101 'invalid device ordinal'");
    for (int b = 0; b < a; b++) {
      // NCCL tells GPUs apart by their bus ids, which the slices of one GPU share.
      if (fake::setting("DOUBLE_MIG", 0)) return warn(ncclInvalidUsage, "Duplicate GPU detected");
      bool is_same = slots[a].gpu == slots[b].gpu && slots[a].host == slots[b].host;
      if (is_same && (!sharing || fake::setting("DOUBLE_NO_SHARING", 0)))
        return warn(ncclInvalidUsage, "two ranks on one GPU");
    }
  }
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int world, ncclUniqueId id, int rank,
                                    ncclConfig_t* given) {
  const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
  ncclConfig_t config = defaults;
  memcpy(&config, given, std::min(given->size, sizeof config));
  REQUIRE(config.magic == defaults.magic && config.version >= NCCL_VERSION(2, 14, 0) &&
              config.cgaClusterSize == NCCL_CONFIG_UNDEF_INT,
          "not the config of a communicator");
  bool is_2_26 = fake::setting("DOUBLE_NCCL", 23007) / 100 == 226;
  REQUIRE(config.blocking == 0 || is_2_26, "a blocking communicator cannot be given up");
  int file = open(id.internal + 100, O_RDWR), gpu = fake::current_gpu();
  REQUIRE(file >= 0 && !ftruncate(file, world * sizeof(RankSlot)),
          "an id that ncclGetUniqueId did not make");
  auto* slots = (RankSlot*)mmap(nullptr, world * sizeof(RankSlot), PROT_READ | PROT_WRITE,
                                MAP_SHARED, file, 0);
  REQUIRE(rank < world && world <= MAX_WORLD && !slots[rank].joined, "rank %d cannot join", rank);
  slots[rank].gpu = gpu, slots[rank].host = fake::setting("DOUBLE_HOST", 0), slots[rank].joined = 1;
  ncclComm_t comm = *out = new ncclComm{slots, rank, world, gpu};
  comm->in_progress = [=] {
    if (!std::all_of(slots, slots + world, [](RankSlot& it) { return it.joined > 0; })) return false;
    unlink(id.internal + 100);
    // The real 2.26 hangs only now and then.
    if (fake::setting("DOUBLE_JOIN_HANG", 0) || (is_2_26 && !config.blocking)) return false;
    if ((comm->error = refusal_to_join(slots, world))) return true;
    fake::note("join %d of %d on GPU %d", rank, world, gpu);
    return fake::end_set_up(), true;
  };
  if (!(comm->blocks = config.blocking)) return ncclInProgress;
  while (!comm->in_progress()) usleep(1000);
  return comm->in_progress = nullptr, comm->error;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  REQUIRE(!comm->aborted && comm->gpu == fake::current_gpu(), "an aborted or foreign communicator");
  REQUIRE(op == ncclSum && !in_group, "not a plain sum");
  size_t bytes = count * size_of(type);
  REQUIRE(bytes <= sizeof Message::bytes, "the double cannot carry %zu bytes", bytes);
  fake::check_span(from, bytes, "the input of an all-reduce");
  fake::check_span(to, bytes, "the result of an all-reduce");
  fake::note("all-reduce %zu %s", count, name_of(type));
  auto work = [=, call = ++comm->calls] {
    if (comm->aborted) return true;
    if (fake::fails_at("DOUBLE_NCCL_ERROR", call))
      comm->error = warn(ncclRemoteError, "the cable is cut");
    if (comm->error || fake::fails_at("DOUBLE_NCCL_HANG", call)) return false;
    if (RankSlot& own = comm->slots[comm->rank]; own.sent < call) {
      own.messages[call % 2].count = count, own.messages[call % 2].type = type;
      memcpy(own.messages[call % 2].bytes, from, bytes);
      own.sent = call;
    }
    for (RankSlot* slot = comm->slots; slot < comm->slots + comm->world; slot++) {
      if (slot->sent < call) return false;
      Message& theirs = slot->messages[call % 2];
      REQUIRE(theirs.count == count && theirs.type == type, "ranks differ on all-reduce %ld", call);
    }
    if (type == ncclInt64)
      comm->sum(call, (int64_t*)to, count);
    else if (type == ncclFloat16)
      comm->sum(call, (_Float16*)to, count);
    else if (type == ncclBfloat16)
      comm->sum(call, (Bf16*)to, count);
    else
      comm->sum(call, (float*)to, count);
    const char *proto = getenv("NCCL_PROTO"), *bad = getenv("DOUBLE_BAD_PROTO");
    if (fake::fails_at("DOUBLE_NCCL_CORRUPT", call) || (proto && bad && !strcmp(proto, bad)))
      ((char*)to)[bytes - 4] ^= 1;
    return true;
  };
  // A real GPU sends its part while its host is busy with something else, so this one does so now.
  return comm->begin([=] { fake::enqueue(stream, work), fake::run_queue(); });
}

ncclResult_t ncclGroupStart() {
  REQUIRE(!in_group, "a group inside a group");
  return in_group = true, ncclSuccess;
}

static ncclResult_t add_to_group(Transfer it) {
  // Outside a group, two ranks that both send first would wait for each other.
  REQUIRE(in_group, "a send or a receive outside a group");
  REQUIRE(!it.comm->aborted && it.peer >= 0 && it.peer < it.comm->world, "no peer %d", it.peer);
  fake::check_span(it.buffer, it.count * size_of(it.type), "the buffer of a send or a receive");
  fake::note("%s %zu %s", it.is_send ? "send" : "receive", it.count, name_of(it.type));
  return group.push_back(it), ncclSuccess;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add_to_group({true, (void*)from, count, type, peer, comm, stream});
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_to_group({false, to, count, type, peer, comm, stream});
}

// A group ends once each of its sends has been taken and each of its receives has been filled, so
// one without a partner hangs, as it does in NCCL.
ncclResult_t ncclGroupEnd() {
  REQUIRE(in_group, "no group to end");
  std::vector<Transfer> all = std::move(group);
  in_group = false, group.clear();
  if (all.empty()) return ncclSuccess;
  ncclComm_t comm = all[0].comm;
  auto work = [=, call = ++comm->groups, is_posted = false]() mutable {
    if (comm->aborted) return true;
    RankSlot& own = comm->slots[comm->rank];
    size_t offset = 0;
    for (Transfer& it : all) {
      if (is_posted || !it.is_send) continue;
      size_t bytes = it.count * size_of(it.type);
      REQUIRE(offset + bytes <= sizeof Message::bytes, "the double cannot carry so many bytes");
      memcpy(own.outbox.bytes + offset, it.buffer, bytes);
      own.outbox.counts[it.peer] = bytes, own.outbox.offsets[it.peer] = offset;
      offset += bytes, own.posted[it.peer]++;
    }
    is_posted = true;
    auto is_done = [&](Transfer& it) {
      if (it.is_send) return own.taken[it.peer] == own.posted[it.peer];
      RankSlot& from = comm->slots[it.peer];
      if (from.taken[comm->rank] == from.posted[comm->rank]) return false;
      size_t bytes = it.count * size_of(it.type);
      REQUIRE(from.outbox.counts[comm->rank] == bytes, "a send and its receive differ in size");
      memcpy(it.buffer, from.outbox.bytes + from.outbox.offsets[comm->rank], bytes);
      if (fake::fails_at("DOUBLE_RECEIVE_CORRUPT", call)) ((char*)it.buffer)[bytes - 4] ^= 1;
      return from.taken[comm->rank]++, true;
    };
    std::vector<Transfer> waiting;
    for (Transfer& it : all) {
      if (!is_done(it)) waiting.push_back(it);
    }
    all = waiting;
    return all.empty();
  };
  // For the same reason it takes its peers' parts now, unless they are very late.
  return comm->begin([=] {
    fake::enqueue(all[0].stream, work);
    for (int waited = 0; !fake::run_queue() && waited < 2000; waited++) usleep(1000);
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  REQUIRE(!comm->aborted, "a question to an aborted communicator");
  if (comm->in_progress && comm->in_progress()) comm->in_progress = nullptr;
  return *error = comm->in_progress ? ncclInProgress : comm->error, ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  REQUIRE(!comm->aborted, "a second abort");
  fake::note("abort");
  return comm->aborted = true, ncclSuccess;
}
