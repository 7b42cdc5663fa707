/* Stands in for NVIDIA's libcuda.so.1 and libnvidia-ml.so.1. The file "cards" beside it describes the host.
 * It cannot make a context, so whatever works against it has made none. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101, MOST = 64 };
enum { NVML_NOT_FOUND = 6, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };

static int cards, version, capability, error, hangs, visible[MOST], count = -1;
static unsigned long long total, used[MOST];

__attribute__((constructor)) static void load(void) {
    Dl_info self;
    char path[4096];
    dladdr((void *)load, &self);
    snprintf(path, sizeof path, "%.*s/cards", (int)(strrchr(self.dli_fname, '/') - self.dli_fname), self.dli_fname);
    FILE *file = fopen(path, "r");
    if (!file || fscanf(file, "%d %d %d %d %d %llu", &cards, &version, &capability, &error, &hangs, &total) != 6)
        abort();
    for (int card = 0; card < cards && fscanf(file, "%llu", &used[card]) == 1; card++) {}
    fclose(file);
}

/* Card 3 is GPU-03030303-0303-0303-0303-030303030303. */
static char *uuid_of(int card, char *text) {
    strcpy(text, "GPU-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx");
    for (char *at = text; (at = strchr(at, 'x')); at += 2) {
        at[0] = "0123456789abcdef"[card / 16];
        at[1] = "0123456789abcdef"[card % 16];
    }
    return text;
}

/* An index, or the start of exactly one UUID. Otherwise -1. */
static int card_named(const char *word) {
    char text[48], *end;
    int found = -1;
    if (strncmp(word, "GPU-", 4)) {
        long index = strtol(word, &end, 10);
        return end > word && index >= 0 && index < cards ? index : -1;
    }
    for (int card = 0; card < cards; card++)
        if (!strncmp(uuid_of(card, text), word, strlen(word))) {
            if (found >= 0) return -1;
            found = card;
        }
    return found;
}

/* The list ends at its first invalid entry, and a repeated one spoils all of it. */
int cuInit(unsigned flags) {
    while (hangs) pause();
    if (error) return error;
    int found = 0, card;
    char *list = getenv("CUDA_VISIBLE_DEVICES"), *word;
    if (!list)
        for (; found < cards; found++) visible[found] = found;
    else
        for (list = strdup(list); (word = strsep(&list, ",")) && (card = card_named(word)) >= 0;) {
            for (int earlier = 0; earlier < found; earlier++)
                if (visible[earlier] == card) return INVALID_DEVICE;
            visible[found++] = card;
        }
    if (!found) return NO_DEVICE;
    count = found;
    return 0;
}

static int check(int device) { return count < 0 ? NOT_INITIALIZED : device < 0 || device >= count ? INVALID_DEVICE : 0; }

int cuDriverGetVersion(int *out) { return *out = version, 0; }
int cuDeviceGetCount(int *out) { return count < 0 ? NOT_INITIALIZED : (*out = count, 0); }
int cuDeviceGet(int *out, int device) { return *out = device, check(device); }
int cuDeviceGetName(char *out, int size, int device) { return snprintf(out, size, "Stand-in GPU"), check(device); }
int cuDeviceGetUuid_v2(char *out, int device) { return check(device) ?: (memset(out, visible[device], 16), 0); }

int cuDeviceGetAttribute(int *out, int attribute, int device) {
    if (attribute != CAPABILITY_MAJOR && attribute != CAPABILITY_MINOR) return INVALID_VALUE;
    *out = attribute == CAPABILITY_MAJOR ? capability / 10 : capability % 10;
    return check(device);
}

int cuGetErrorString(int code, const char **out) {
    switch (code) {
        case NO_DEVICE: return *out = "no CUDA-capable device is detected", 0;
        case INVALID_DEVICE: return *out = "invalid device ordinal", 0;
        case 802: return *out = "system not yet initialized", 0;
        case 803: return *out = "system has unsupported display driver / cuda driver combination", 0;
        case 999: return *out = "unknown error", 0;
        default: return *out = NULL, INVALID_VALUE;
    }
}

/* NVML sees every card, whatever CUDA_VISIBLE_DEVICES says. A handle points at the card's used memory. */
typedef unsigned long long *handle;

int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *out) { return *out = cards, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned card, handle *out) { return *out = &used[card], 0; }
int nvmlDeviceGetUUID(handle card, char *out, unsigned size) { return uuid_of(card - used, out), 0; }

int nvmlDeviceGetHandleByUUID(const char *uuid, handle *out) {
    int card = strlen(uuid) == 40 ? card_named(uuid) : -1;
    return card < 0 ? NVML_NOT_FOUND : (*out = &used[card], 0);
}

int nvmlDeviceGetMemoryInfo(handle card, unsigned long long out[3]) {
    return out[0] = total, out[1] = total - *card, out[2] = *card, 0;
}

/* The same cards, for a copy of this library that is named libamdhip64.so. */
int hipGetDeviceCount(int *out) {
    if (getenv("HIP_VISIBLE_DEVICES")) setenv("CUDA_VISIBLE_DEVICES", getenv("HIP_VISIBLE_DEVICES"), 1);
    return cuInit(0) ?: cuDeviceGetCount(out);
}

const char *hipGetErrorString(int code) { return code == NO_DEVICE ? "no ROCm-capable device is detected" : "unknown error"; }
