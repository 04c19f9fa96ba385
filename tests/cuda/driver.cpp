// A stand-in for libcuda.so.1 with two sm_90 cards, which runs kernels on the CPU.
//
// It allows all that a real driver may do. Work stays on its stream until something waits for it,
// and no stream waits for another. Freeing poisons memory at once. A card's memory is unreadable to
// the host and to the other card's kernels. threads.h runs the blocks.
#include <dlfcn.h>
#include <errno.h>
#include <sanitizer/asan_interface.h>
#include <spawn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "threads.h"

enum { INVALID = 1, NO_MEMORY = 2, NO_CONTEXT = 201, NO_BINARY = 209, WRONG_HANDLE = 400, NOT_FOUND = 500,
       NOT_READY = 600, CAPTURING = 900 };
const size_t ARENA = size_t(1) << 34, LARGEST = 1 << 30, PAGE = 4096, MOST_QUEUED = 256;
const int CARDS = 2, NO_CARD = -1, RELAXED = 2;
struct Module { int card; std::string image; };
// `path` lacks the suffix of its source or its library. `start` is null until the first launch.
struct Function { int card; std::string path; void (*start)(void *); size_t size; };
// `card` is the one whose memory it may touch.
struct Work { int card; std::function<void()> run; };
struct Stream {
  int card;
  std::deque<Work> queue;
  int64_t given = 0, done = 0;
  std::vector<Work> *capture = nullptr;
};
struct Event { int card; Stream *stream = nullptr; int64_t position = 0; };
struct Card {
  char *arena = (char *)mmap(0, ARENA, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  size_t used = 0;
  bool is_open = false;
};

static std::recursive_mutex mutex;
static Card cards[CARDS];
// The first are the cards' default streams.
static std::deque<Stream> streams = {{0}, {1}};
static std::map<char *, size_t> sizes;
static int captures;
static bool is_spoilt;
static thread_local int contexts[64], depth, capture_mode;

extern "C" {
// For the tests.
int64_t waits, launches, last_stream, allocations;
}

static bool is_on_a_card(void *address) {
  for (Card &card : cards)
    if (card.arena <= address && address < card.arena + ARENA) return true;
  return false;
}

static void open_only(int card) {
  for (int n = 0; n < CARDS; n++) {
    bool is_wanted = card == n;
    if (std::exchange(cards[n].is_open, is_wanted) != is_wanted)
      mprotect(cards[n].arena, cards[n].used, is_wanted ? PROT_READ | PROT_WRITE : PROT_NONE);
  }
}

static int run_until(Stream &stream, int64_t position) {
  while (stream.done < position) {
    Work work = std::move(stream.queue.front());
    stream.queue.pop_front();
    open_only(work.card);
    work.run();
    stream.done++;
  }
  open_only(NO_CARD);
  return 0;
}

static int current() { return contexts[depth - 1]; }
// 1 is another name of the default stream.
static Stream &stream_of(int64_t handle) { return handle > 1 ? *(Stream *)handle : streams[current()]; }

static int enqueue(int64_t handle, Work work) {
  Stream &stream = stream_of(handle);
  if (stream.card != current()) return WRONG_HANDLE;
  if (stream.capture) return stream.capture->push_back(work), 0;
  stream.queue.push_back(work);
  stream.given++;
  return stream.queue.size() > MOST_QUEUED ? run_until(stream, stream.given - MOST_QUEUED / 2) : 0;
}

// Opens a kernel's library, which the script of emulate.py builds if no process has yet.
static bool load(Function &function) {
  std::string library = function.path + ".so";
  if (access(library.c_str(), F_OK)) {
    std::string script = function.path.substr(0, function.path.rfind('/')) + "/build";
    char *arguments[] = {script.data(), function.path.data(), nullptr}, *no_environment[] = {nullptr};
    pid_t builder;
    if (posix_spawn(&builder, script.c_str(), nullptr, nullptr, arguments, no_environment)) return false;
    while (waitpid(builder, nullptr, 0) < 0 && errno == EINTR) continue;
  }
  void *opened = dlopen(library.c_str(), RTLD_NOW);
  if (!opened) return false;
  function.start = (void (*)(void *))dlsym(opened, "kernel_start");
  function.size = *(size_t *)dlsym(opened, "kernel_size");
  return true;
}

#define ENTER std::lock_guard<std::recursive_mutex> guard(mutex); if (!depth) return NO_CONTEXT
#define UNSAFE_IN_CAPTURE ENTER; if (captures && capture_mode != RELAXED) return is_spoilt = true, CAPTURING
#define WAITS ENTER; if (captures) return is_spoilt = true, CAPTURING; waits++

extern "C" {
// cuda-bindings finds every function through this one, by its name without a version.
int cuGetProcAddress_v2(const char *name, void **function, int, uint64_t, int *is_missing) {
  static void *self = dlopen("libcuda.so.1", RTLD_NOW);
  *function = dlsym(self, (name + std::string("_v2")).c_str()) ?: dlsym(self, name);
  if (is_missing) *is_missing = !*function;
  return 0;
}
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuInit(unsigned) { return 0; }
int cuGetErrorString(int, const char **text) { *text = "emulated error"; return 0; }
int cuDeviceGetCount(int *count) { *count = CARDS; return 0; }
int cuDeviceGet(int *device, int number) { *device = number; return number < CARDS ? 0 : INVALID; }
int cuDeviceGetAttribute(int *value, int key, int) { *value = key == 75 ? 9 : 0; return 0; }
int cuDevicePrimaryCtxRetain(Card **context, int card) { *context = cards + card; return 0; }
int cuCtxPushCurrent_v2(Card *context) { contexts[depth++] = context - cards; return 0; }
int cuCtxPopCurrent_v2(void **) { return depth-- ? 0 : NO_CONTEXT; }
int cuCtxSynchronize() {
  WAITS;
  // The stream that was given work last goes first, which is the worst order for a missing wait.
  Stream &last = stream_of(last_stream);
  if (last.card == current()) run_until(last, last.given);
  for (auto &stream : streams)
    if (stream.card == current()) run_until(stream, stream.given);
  return 0;
}
int cuStreamSynchronize(int64_t handle) { WAITS; return run_until(stream_of(handle), stream_of(handle).given); }

// For the stand-ins for frameworks' pools, which neither wait nor end a capture.
int pool_allocate(char **address, size_t size) {
  ENTER;
  Card &card = cards[current()];
  if (size > LARGEST || card.used + size > ARENA - 2 * PAGE) return NO_MEMORY;
  size_t room = (size / PAGE + 2) * PAGE;
  *address = card.arena + card.used;
  card.used += room;
  sizes[*address] = room;
  ASAN_POISON_MEMORY_REGION(*address + size, room - size);
  open_only(current());
  memset(*address, 0xff, size);
  open_only(NO_CARD);
  return 0;
}
static int poison(char *address) {
  ASAN_POISON_MEMORY_REGION(address, sizes.at(address));
  return madvise(address, sizes.at(address), MADV_DONTNEED);
}
// A pool reuses a block for later work on the stream that it was made for.
int pool_free(char *address, int64_t stream) {
  ENTER;
  return stream_of(stream).capture ? 0 : enqueue(stream, {NO_CARD, [=] { poison(address); }});
}
int cuMemAlloc_v2(char **address, size_t size) { WAITS; allocations++; return pool_allocate(address, size); }
int cuMemFree_v2(char *address) { WAITS; return poison(address); }
int cuMemHostAlloc(void **address, size_t size, unsigned) { UNSAFE_IN_CAPTURE; waits++; *address = malloc(size); return 0; }
int cuMemFreeHost(void *address) { WAITS; free(address); return 0; }

int cuMemsetD8Async(char *to, unsigned char byte, size_t size, int64_t stream) {
  ENTER;
  return enqueue(last_stream = stream, {current(), [=] { memset(to, byte, size); }});
}
int cuMemcpyDtoDAsync_v2(char *to, char *from, size_t size, int64_t stream) {
  ENTER;
  return enqueue(last_stream = stream, {current(), [=] { memmove(to, from, size); }});
}
int cuMemcpyHtoDAsync_v2(char *to, char *from, size_t size, int64_t stream) { return cuMemcpyDtoDAsync_v2(to, from, size, stream); }
int cuMemcpyDtoHAsync_v2(char *to, char *from, size_t size, int64_t stream) { return cuMemcpyDtoDAsync_v2(to, from, size, stream); }
int cuMemcpyHtoD_v2(char *to, char *from, size_t size) { return cuMemcpyDtoDAsync_v2(to, from, size, 0) ?: cuStreamSynchronize(0); }
int cuMemcpyDtoH_v2(char *to, char *from, size_t size) { return cuMemcpyHtoD_v2(to, from, size); }

int cuEventCreate(Event **event, unsigned) { ENTER; *event = new Event{current()}; return 0; }
int cuEventRecord(Event *event, int64_t handle) {
  ENTER;
  Stream &stream = stream_of(handle);
  if (stream.capture) return is_spoilt = true, CAPTURING;
  if (stream.card != event->card) return WRONG_HANDLE;
  event->stream = &stream, event->position = stream.given;
  return 0;
}
int cuEventQuery(Event *event) { UNSAFE_IN_CAPTURE; return event->stream && event->stream->done < event->position ? NOT_READY : 0; }
int cuEventSynchronize(Event *event) {
  UNSAFE_IN_CAPTURE;
  return cuEventQuery(event) ? waits++, run_until(*event->stream, event->position) : 0;
}
int cuEventDestroy_v2(Event *event) { ENTER; delete event; return 0; }
int cuStreamWaitEvent(int64_t stream, Event *event, unsigned) {
  ENTER;
  if (stream_of(stream).capture) return is_spoilt = true, CAPTURING;
  return enqueue(stream, {NO_CARD, [then = *event] { if (then.stream) run_until(*then.stream, then.position); }});
}

int cuStreamCreate(Stream **stream, unsigned) { ENTER; *stream = &streams.emplace_back(Stream{current()}); return 0; }
int cuStreamIsCapturing(int64_t stream, int *status) { ENTER; *status = stream_of(stream).capture != nullptr; return 0; }
int cuStreamBeginCapture_v2(int64_t stream, int) { ENTER; captures++; stream_of(stream).capture = new std::vector<Work>; return 0; }
int cuStreamEndCapture(int64_t stream, std::vector<Work> **graph) {
  ENTER;
  captures--;
  *graph = std::exchange(stream_of(stream).capture, nullptr);
  return std::exchange(is_spoilt, false) ? CAPTURING : 0;
}
int cuThreadExchangeStreamCaptureMode(int *mode) { std::swap(*mode, capture_mode); return 0; }
int cuGraphInstantiateWithFlags(void **runnable, void *graph, uint64_t) { *runnable = graph; return 0; }
int cuGraphLaunch(std::vector<Work> *graph, int64_t stream) { ENTER; for (auto &work : *graph) enqueue(stream, work); return 0; }

// An image is text, as the stand-in for nvcc writes it.
int cuModuleLoadData(Module **module, const char *image) {
  ENTER;
  if (strncmp(image, "sm_90\n", 6) && strncmp(image, "compute_", 8)) return NO_BINARY;
  *module = new Module{current(), image};
  return 0;
}
int cuModuleGetFunction(Function **function, Module *module, const char *name) {
  ENTER;
  std::string &image = module->image, heading = std::string("\n") + name + " ";
  size_t line = image.find(heading);
  if (line == image.npos) return NOT_FOUND;
  size_t path = line + heading.size();
  *function = new Function{module->card, image.substr(path, image.find('\n', path) - path)};
  return 0;
}
int cuLaunchKernel(Function *function, unsigned blocks, unsigned by, unsigned bz, unsigned threads, unsigned ty,
                   unsigned tz, unsigned shared, int64_t stream, char **parameters, void *extra) {
  ENTER;
  if (!blocks || threads > 1024 || by * bz * ty * tz != 1 || shared || extra) return INVALID;
  if (function->card != current()) return WRONG_HANDLE;
  if (!function->start && !load(*function)) return NO_BINARY;
  launches++;
  std::vector<char> copy(*parameters, *parameters + function->size);
  return enqueue(last_stream = stream, {current(), [=]() mutable {
    run_grid(function->start, copy.data(), blocks, threads);
  }});
}
}
