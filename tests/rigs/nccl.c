/* A stand-in for NCCL on the dry GPU, under torch's real ProcessGroupNCCL. Preloaded by with-dry-nccl.
 * A call returns at once and moves no data. It is finished when every rank that takes part has issued it, and until
 * then whatever waits for its stream or for the device blocks, as on a card. Calls that differ between ranks are counted. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_RANKS 4
#define MAX_COMMS 64
#define MAX_STREAMS 256
#define LOG_LENGTH 8192
#define CHANNELS (1 + MAX_RANKS * MAX_RANKS) /* one for the collectives, and one from each rank to each */
#define LARGE_COUNT (1 << 18)
#define UNHANDLED_CUDA_ERROR 1
#define NOT_READY 600
#define PREMUL_SUM 99

enum kind { ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, GATHER, SCATTER, TRANSFER, KINDS };
typedef struct { long kind, count, type, op, root; } Call;
typedef struct { volatile unsigned issued[MAX_RANKS], logged; Call log[LOG_LENGTH]; } Channel;
typedef struct { volatile int lock, joined, splitting, color[2][MAX_RANKS], key[2][MAX_RANKS]; Channel channels[CHANNELS]; } Shared;
typedef struct { Shared *shared; int rank, size, splits; volatile int is_closed; char connected[KINDS][2], name[128]; } Comm;
typedef struct { char name[128]; } Id;
/* For a stream or an event: how many calls of each channel must be finished before it is. */
typedef struct { unsigned calls[MAX_COMMS][CHANNELS]; } Waits;

/* For tests. With dry_nccl_buffer_bytes, each algorithm takes that much of the card at its first use. */
size_t dry_nccl_mismatches, dry_nccl_buffer_bytes, dry_nccl_waits_with_gil;
static Comm comms[MAX_COMMS];
static volatile int comm_count;
static Waits device;
static struct { void *handle; Waits waits; } streams[MAX_STREAMS];
static int stream_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static Waits *waits_of(void *stream) {
  pthread_mutex_lock(&lock);
  int i = 0;
  while (i < stream_count && streams[i].handle != stream) i++;
  if (i == MAX_STREAMS) abort();
  if (i == stream_count) streams[stream_count++].handle = stream;
  pthread_mutex_unlock(&lock);
  return &streams[i].waits;
}

static int takes_part(int channel, int rank) {
  return !channel || rank == (channel - 1) / MAX_RANKS || rank == (channel - 1) % MAX_RANKS;
}

static int is_finished(Waits *waits) {
  for (int i = 0; i < comm_count; i++)
    for (int channel = 0; channel < CHANNELS && !comms[i].is_closed; channel++)
      for (int rank = 0; rank < comms[i].size && waits->calls[i][channel]; rank++)
        if (takes_part(channel, rank) && comms[i].shared->channels[channel].issued[rank] < waits->calls[i][channel]) return 0;
  return 1;
}

static int wait_for(Waits *waits) {
  if (is_finished(waits)) return 0;
  Waits until = *waits;
  int has_gil = ((int (*)(void))dlsym(RTLD_DEFAULT, "PyGILState_Check"))();
  dry_nccl_waits_with_gil += has_gil;
  char path[512]; /* A file tells the other ranks, because no Python runs here meanwhile. */
  snprintf(path, sizeof path, "%s/waiting-with-gil", getenv("DRY_NCCL_DIR"));
  if (has_gil) close(creat(path, 0600));
  while (!is_finished(&until)) usleep(200);
  if (has_gil) unlink(path);
  return 0;
}

static int connect_algorithm(Comm *comm, Call call) {
  char *is_connected = &comm->connected[call.kind][call.count >= LARGE_COUNT];
  int (*allocate)(void **, size_t) = dlsym(RTLD_DEFAULT, "cudaMalloc");
  void *buffer;
  if (!*is_connected && dry_nccl_buffer_bytes && allocate(&buffer, dry_nccl_buffer_bytes)) return 0;
  return *is_connected = 1;
}

static int issue(Comm *comm, int index, void *stream, Call call) {
  if (!connect_algorithm(comm, call)) return UNHANDLED_CUDA_ERROR;
  Channel *channel = &comm->shared->channels[index];
  while (__sync_lock_test_and_set(&comm->shared->lock, 1)) usleep(10);
  unsigned position = channel->issued[comm->rank];
  Call *first = &channel->log[position % LOG_LENGTH];
  if (position == channel->logged) *first = call, channel->logged++;
  if (memcmp(first, &call, sizeof call)) {
    dry_nccl_mismatches++;
    fprintf(stderr, "NCCL call %u differs on rank %d: kind %ld/%ld, count %ld/%ld, type %ld/%ld, op %ld/%ld\n", position,
            comm->rank, call.kind, first->kind, call.count, first->count, call.type, first->type, call.op, first->op);
  }
  channel->issued[comm->rank]++;
  __sync_lock_release(&comm->shared->lock);
  waits_of(stream)->calls[comm - comms][index] = device.calls[comm - comms][index] = position + 1;
  return 0;
}

/* Communicators */

static int join(Comm **out, const char *name, int size, int rank) {
  char path[512];
  snprintf(path, sizeof path, "%s/%s", getenv("DRY_NCCL_DIR"), name);
  int file = open(path, O_RDWR | O_CREAT, 0600);
  if (comm_count == MAX_COMMS || size > MAX_RANKS || ftruncate(file, sizeof(Shared))) abort();
  Comm *comm = *out = &comms[comm_count];
  *comm = (Comm){mmap(NULL, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), rank, size};
  close(file);
  snprintf(comm->name, sizeof comm->name, "%s", name);
  comm_count++;
  __sync_fetch_and_add(&comm->shared->joined, 1);
  while (comm->shared->joined < size) usleep(200);
  return 0;
}

int ncclGetUniqueId(Id *id) {
  static int made;
  *id = (Id){0};
  sprintf(id->name, "%d-%d", getpid(), made++);
  return 0;
}
int ncclCommInitRank(Comm **out, int size, Id id, int rank) { return join(out, id.name, size, rank); }
int ncclCommInitRankConfig(Comm **out, int size, Id id, int rank, void *config) { return join(out, id.name, size, rank); }

int ncclCommSplit(Comm *parent, int color, int key, Comm **out, void *config) {
  Shared *shared = parent->shared;
  int round = parent->splits++, turn = round % 2, size = 0, rank = 0;
  shared->color[turn][parent->rank] = color, shared->key[turn][parent->rank] = key;
  __sync_fetch_and_add(&shared->splitting, 1);
  while (shared->splitting < (round + 1) * parent->size) usleep(200);
  for (int other = 0; other < parent->size; other++)
    if (shared->color[turn][other] == color) size++, rank += shared->key[turn][other] < key;
  char name[128];
  snprintf(name, sizeof name, "%.100s.%d.%d", parent->name, round, color);
  *out = NULL;
  return color < 0 ? 0 : join(out, name, size, rank);
}

int ncclCommCount(Comm *comm, int *out) { *out = comm->size; return 0; }
int ncclCommUserRank(Comm *comm, int *out) { *out = comm->rank; return 0; }
int ncclCommGetAsyncError(Comm *comm, int *out) { *out = 0; return 0; }
int ncclCommFinalize(Comm *comm) { return 0; }
int ncclCommDestroy(Comm *comm) { comm->is_closed = 1; return 0; }
int ncclCommAbort(Comm *comm) { comm->is_closed = 1; return 0; }
int ncclRedOpCreatePreMulSum(int *out) { *out = PREMUL_SUM; return 0; }
int ncclRedOpDestroy(void) { return 0; }
int ncclGroupStart(void) { return 0; }
int ncclGroupEnd(void) { return 0; }
const char *ncclGetLastError(void) { return "Cuda failure 2 'out of memory'"; }

/* Calls */

#define COLLECTIVE(...) issue(comm, 0, stream, (Call){__VA_ARGS__})
#define BUFFERS void *in, void *out, size_t count, int type
int ncclAllReduce(BUFFERS, int op, Comm *comm, void *stream) { return COLLECTIVE(ALL_REDUCE, count, type, op); }
int ncclReduceScatter(BUFFERS, int op, Comm *comm, void *stream) { return COLLECTIVE(REDUCE_SCATTER, count, type, op); }
int ncclReduce(BUFFERS, int op, int root, Comm *comm, void *stream) { return COLLECTIVE(REDUCE, count, type, op, root); }
int ncclAllGather(BUFFERS, Comm *comm, void *stream) { return COLLECTIVE(ALL_GATHER, count, type); }
int ncclAlltoAll(BUFFERS, Comm *comm, void *stream) { return COLLECTIVE(ALL_TO_ALL, count, type); }
int ncclGather(BUFFERS, int root, Comm *comm, void *stream) { return COLLECTIVE(GATHER, count, type, 0, root); }
int ncclScatter(BUFFERS, int root, Comm *comm, void *stream) { return COLLECTIVE(SCATTER, count, type, 0, root); }
int ncclBroadcast(BUFFERS, int root, Comm *comm, void *stream) { return COLLECTIVE(BROADCAST, count, type, 0, root); }
int ncclBcast(void *at, size_t count, int type, int root, Comm *comm, void *stream) {
  return ncclBroadcast(at, at, count, type, root, comm, stream);
}

static int transfer(Comm *comm, int from, int to, size_t count, int type, void *stream) {
  return from == to ? 0 : issue(comm, 1 + from * MAX_RANKS + to, stream, (Call){TRANSFER, count, type});
}
int ncclSend(void *at, size_t count, int type, int to, Comm *comm, void *stream) { return transfer(comm, comm->rank, to, count, type, stream); }
int ncclRecv(void *at, size_t count, int type, int from, Comm *comm, void *stream) { return transfer(comm, from, comm->rank, count, type, stream); }

/* Waiting */

int cudaFree(void *at) {
  if (at) wait_for(&device);
  return ((int (*)(void *))dlsym(RTLD_NEXT, "cudaFree"))(at);
}
int cudaDeviceSynchronize(void) { return wait_for(&device); }
int cudaStreamSynchronize(void *stream) { return wait_for(waits_of(stream)); }
int cudaStreamQuery(void *stream) { return is_finished(waits_of(stream)) ? 0 : NOT_READY; }
int cudaEventCreateWithFlags(Waits **out) { *out = calloc(1, sizeof(Waits)); return 0; }
int cudaEventRecord(Waits *event, void *stream) { *event = *waits_of(stream); return 0; }
int cudaEventRecordWithFlags(Waits *event, void *stream) { return cudaEventRecord(event, stream); }
int cudaEventQuery(Waits *event) { return is_finished(event) ? 0 : NOT_READY; }
int cudaEventSynchronize(Waits *event) { return wait_for(event); }
int cudaStreamWaitEvent(void *stream, Waits *event) {
  Waits *waits = waits_of(stream);
  for (int i = 0; i < comm_count; i++)
    for (int channel = 0; channel < CHANNELS; channel++)
      if (event->calls[i][channel] > waits->calls[i][channel]) waits->calls[i][channel] = event->calls[i][channel];
  return 0;
}
