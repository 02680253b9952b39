/* Tensors and tensor sets. */
#include "standin.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

API _Atomic size_t standin_bytes_written; /* by the host, to all cores */

API NRT_STATUS nrt_tensor_allocate(int placement, int core, size_t size, const char *name,
                                   nrt_tensor_t **result) {
    (void)name;
    TRY(enter(__func__, core));
    if (placement != 0 || !size) return refuse(NRT_INVALID, "an empty tensor, or not on the device");
    TRY(reserve(core, size));
    /* Shared, so that /proc counts it apart from the host's own memory. */
    char *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(data != MAP_FAILED, "the host cannot hold this tensor");
    memset(data, 0xff, size); /* NaN in every float type, and -1 as an index */
    *result = malloc(sizeof **result);
    **result = (nrt_tensor_t){TENSOR, core, size, data, 0};
    open_handles++;
    return NRT_SUCCESS;
}

API void nrt_tensor_free(nrt_tensor_t **handle) {
    nrt_tensor_t *tensor = *handle;
    require_kind(tensor, TENSOR);
    require(!tensor->sets, "a tensor was freed before a set that holds it");
    munmap(tensor->data, tensor->size);
    give_back(tensor->core, tensor->size);
    tensor->kind = FREED;
    *handle = NULL;
    open_handles--;
}

static NRT_STATUS reach(const char *function, const nrt_tensor_t *tensor, size_t offset,
                        size_t size) {
    require_kind(tensor, TENSOR);
    TRY(enter(function, tensor->core));
    return offset + size <= tensor->size ? NRT_SUCCESS : refuse(NRT_INVALID, "past a tensor's end");
}

API NRT_STATUS nrt_tensor_write(nrt_tensor_t *tensor, const void *from, size_t offset, size_t size) {
    TRY(reach(__func__, tensor, offset, size));
    memcpy(tensor->data + offset, from, size);
    standin_bytes_written += size;
    return NRT_SUCCESS;
}

API NRT_STATUS nrt_tensor_read(const nrt_tensor_t *tensor, void *into, size_t offset, size_t size) {
    TRY(reach(__func__, tensor, offset, size));
    memcpy(into, tensor->data + offset, size);
    return NRT_SUCCESS;
}

API NRT_STATUS nrt_tensor_memset(nrt_tensor_t *tensor, uint64_t offset, int value, size_t size) {
    TRY(reach(__func__, tensor, offset, size));
    memset(tensor->data + offset, value, size);
    return NRT_SUCCESS;
}

API NRT_STATUS nrt_allocate_tensor_set(nrt_tensor_set_t **result) {
    *result = malloc(sizeof **result);
    **result = (nrt_tensor_set_t){TENSOR_SET, 0, NULL};
    open_handles++;
    return NRT_SUCCESS;
}

API void nrt_destroy_tensor_set(nrt_tensor_set_t **handle) {
    nrt_tensor_set_t *set = *handle;
    require_kind(set, TENSOR_SET);
    for (size_t n = 0; n < set->count; n++) set->entries[n].tensor->sets--;
    free(set->entries);
    set->kind = FREED;
    *handle = NULL;
    open_handles--;
}

static size_t position(const nrt_tensor_set_t *set, const char *name) {
    require_kind(set, TENSOR_SET);
    size_t n = 0;
    while (n < set->count && strcmp(set->entries[n].name, name)) n++;
    return n;
}

nrt_tensor_t *find_tensor(const nrt_tensor_set_t *set, const char *name) {
    size_t n = position(set, name);
    return n < set->count ? set->entries[n].tensor : NULL;
}

API NRT_STATUS nrt_add_tensor_to_tensor_set(nrt_tensor_set_t *set, const char *name,
                                            nrt_tensor_t *tensor) {
    require_kind(tensor, TENSOR);
    if (strlen(name) >= NAME_SIZE) return NRT_INVALID;
    size_t n = position(set, name);
    if (n < set->count) set->entries[n].tensor->sets--;
    else set->entries = realloc(set->entries, ++set->count * sizeof *set->entries);
    strcpy(set->entries[n].name, name);
    set->entries[n].tensor = tensor;
    tensor->sets++;
    return NRT_SUCCESS;
}
