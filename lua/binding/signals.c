// Holds requests to stop as a flag, so that a loop can stop where it chooses. A request is put off, but never lost.
#include "lua/binding/signals.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "lua/binding/binding.h"

enum { SAME_REQUEST_MS = 1000 }; // launchers signal a process and then its group, and fingers bounce
enum { STOP_COUNT = 3 };
static const int STOPS[STOP_COUNT] = {SIGINT, SIGTERM, SIGUSR1}; // mpirun passes on the last, and kills nothing

int tide_told_signal;
bool tide_remembers_interrupts;

static struct sigaction usual[STOP_COUNT];
static int holders;
static atomic_llong held_at;
static atomic_int held, held_from_outside;
static bool noticed;

bool tide_is_repeated(_Atomic long long *first) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  long long now = time.tv_sec * 1000LL + time.tv_nsec / 1000000, earlier = 0;
  return !atomic_compare_exchange_strong(first, &earlier, now) && now - earlier > SAME_REQUEST_MS;
}

static void on_signal(int number, siginfo_t *info, void *context) {
  (void)context;
  if (tide_is_repeated(&held_at) && number == SIGINT) { // the way out of a loop that is stuck
    sigaction(SIGINT, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    kill(getpid(), SIGINT);
  }
  held = number;
  // A script that signals itself means to stop just this loop.
  if (info->si_pid != getpid() && (number != SIGINT || tide_remembers_interrupts)) held_from_outside = number;
}

static void restore_handlers(void) {
  for (int i = 0; i < STOP_COUNT; i++) sigaction(STOPS[i], &usual[i], NULL);
}

static void deliver(int number) {
  restore_handlers();
  fflush(NULL);
  raise(number);
}

TIDE_NATIVE(hold_signals) {
  (void)lua;
  if (holders++ > 0) return 0;
  held_at = 0;
  held = 0;
  held_from_outside = 0;
  noticed = false;
  for (int i = 0; i < STOP_COUNT; i++) {
    sigaction(STOPS[i], NULL, &usual[i]);
    if (STOPS[i] == SIGUSR1 && usual[i].sa_handler != SIG_DFL) continue; // the host has a use for it
    sigaction(STOPS[i], &(struct sigaction){.sa_sigaction = on_signal, .sa_flags = SA_RESTART | SA_SIGINFO}, NULL);
  }
  return 0;
}

TIDE_NATIVE(release_signals) {
  (void)lua;
  if (holders == 0 || --holders > 0) return 0;
  restore_handlers();
  if (held && !noticed)
    deliver(held);
  else if (held_from_outside)
    tide_told_signal = held_from_outside;
  return 0;
}

TIDE_NATIVE(was_signalled) {
  if (tide_told_signal) deliver(tide_told_signal); // the script has gone on to another loop, as a sweep does
  noticed = held != 0;
  return lua_pushboolean(lua, noticed || tide_told_signal), 1;
}
