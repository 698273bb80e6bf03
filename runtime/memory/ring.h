/* Doubly linked lists, whose links lie inside their items. A list's head is a link too. */
#ifndef BF_MEMORY_RING_H
#define BF_MEMORY_RING_H

typedef struct bf_link {
    struct bf_link *previous, *next;
} bf_link;

static inline void bf_ring_init(bf_link *head) {
    head->previous = head->next = head;
}

static inline void bf_ring_insert_after(bf_link *place, bf_link *link) {
    *link = (bf_link){place, place->next};
    place->next->previous = link;
    place->next = link;
}

static inline void bf_ring_remove(const bf_link *link) {
    link->previous->next = link->next;
    link->next->previous = link->previous;
}

#endif
